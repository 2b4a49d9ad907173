"""What each release wrote still opens, scores and resumes, with the commands that made it. See `pinning.py`."""

import base64
import json
import shutil
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
import torch
from pinned_runs import POINTS, PROGRAMS, Student, WithZLoss
from pinning import CLASSES, STOP, command, figures_of, records_of, stopping_at
from toys import snapshot

import trainlab as tl

FOLDERS = {"0.1": "format-1", "0.2": "format-3"}
every_release = pytest.mark.parametrize("release", FOLDERS)
every_recipe = pytest.mark.parametrize("name", CLASSES)
text_of_the_first_release = pytest.mark.parametrize("release, name", [("0.1", "text")])


@pytest.fixture
def expected(release, name, tmp_path, monkeypatch):
    """What the release answered. The test runs in a copy of what it wrote."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / FOLDERS[release] / name, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def flat(result, prefix=""):
    found = {}
    for name, value in result.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return {name: value for name, value in found.items() if name not in ("data", "stats.first")}  # they hold paths


def assert_has(result, recorded, rel=1e-3):
    """A later release may report more, and another CPU rounds differently."""
    found = flat(result)
    for name, value in flat(recorded).items():
        assert found[name] == (pytest.approx(value, rel=rel, abs=1e-6) if isinstance(value, float) else value), name


def improve_presets(recipe, monkeypatch):
    """As a later release might: other values for the arguments of `fit`, and for a field of the config."""
    presets = import_module(f"trainlab.recipes.{recipe}.config").presets
    field = {"segmentation": "dropout", "portrait": "pixel_weight"}.get(recipe, "weight_decay")
    for table in (presets.table, presets.variants):
        for name, (config, settings) in table.items():
            monkeypatch.setitem(table, name, (config | {field: 0.123}, settings | {"lr": 0.0123, "warmup": 7}))


def restore_demo(recipe, monkeypatch):
    """Give the name "demo" the values that the stored run recorded, for commands that start a new run."""
    presets = import_module(f"trainlab.recipes.{recipe}.config").presets
    stored = tl.Run("run/stages/full" if recipe == "portrait" else "run").preset
    monkeypatch.setitem(presets.table, "demo", (stored.config, stored.settings))
    variants = {("demo", variant): values for variant, values in stored.variants.items()}
    monkeypatch.setattr(presets, "variants", variants)


def resumed_losses(words, recipe):
    with stopping_at(STOP + 2, recipe) as out:
        command(words)
    return tl.Run(out).history["train/loss"].tolist()


@every_release
@every_recipe
def test_a_run_and_its_export_open_and_score(expected):
    run = tl.Run(expected["eval"]["command"].split()[1])
    assert (run.status, run.step, run.reason) == ("stopped", STOP, None)
    assert run.history["train/loss"].tolist() == expected["losses"][:STOP]
    torch.testing.assert_close(tl.load("export").state_dict(), run.load().state_dict(), rtol=0, atol=0)
    assert_has(command(expected["eval"]["command"]), expected["eval"]["result"])


@every_release
@every_recipe
@pytest.mark.parametrize("improved", [False, True])
def test_a_run_resumes_with_the_releases_losses(name, expected, improved, monkeypatch):
    if improved:
        improve_presets(name, monkeypatch)
    assert resumed_losses(expected["train"], name) == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("release, name", [*product(FOLDERS, ["text", "speech"]), ("0.2", "image")])
def test_prepared_data_opens_and_trains(release, name, expected, monkeypatch):
    assert_has(command(f"check {name} --data prepared"), expected["check"], rel=1e-6)
    words = expected["on_prepared"]["command"]
    if release == "0.1":
        words += " --preset short-brackets-0.1" if name == "text" else " --preset demo-0.1"
    else:
        restore_demo(name, monkeypatch)
    assert command(words)["metrics"]["train/loss"] == pytest.approx(expected["on_prepared"]["loss"], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.* may compute something else here", "ignore:A schedule stops at")
@pytest.mark.parametrize("release", ["0.2"])
@every_recipe
def test_the_authors_conventions_compute_what_they_did(name, expected, monkeypatch):
    restore_demo(name, monkeypatch)
    recorded = expected["as_authors"]
    assert command(recorded["command"])["metrics"]["train/loss"] == pytest.approx(recorded["loss"], rel=1e-4)
    assert_has(command(recorded["eval"]["command"]), recorded["eval"]["result"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("release", ["0.2"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_users_run_opens_and_resumes(name, expected):
    assert_has(figures_of(tl.Run("run")), expected["figures"], rel=1e-4)
    assert_has(records_of(tl.Run("run")), expected["records"])
    assert_has(figures_of(PROGRAMS[name]()), expected["resumed"])


@pytest.mark.parametrize("release, name", [("0.2", "coached")])
def test_a_checkpoint_scores_with_its_teacher_and_its_average(expected):
    for ema, prefix in ((None, "valid"), (0.5, "valid/ema0.5")):
        scores = tl.Run("run").validate({"far": 3 * POINTS}, 2, ema=ema, into=Student())
        assert_has(scores, {name: expected["figures"]["history"][name]["2"] for name in scores})
        assert scores.keys() == {f"{prefix}/far/loss", f"{prefix}/far/gap"}


@pytest.mark.parametrize("release, name", [("0.2", "coached")])
def test_the_report_shows_the_stored_previews(expected):
    page = Path(command("report run")["report"]).read_text()
    pictures = list(Path("run/media").glob("*/*.png"))
    assert len(pictures) == 3 and all(base64.b64encode(file.read_bytes()).decode() in page for file in pictures)
    assert all(text in page for text in (">two<", " and plain", "<audio", "of the points"))


@pytest.mark.parametrize("release, name", [("0.2", "forked")])
def test_a_grids_run_keeps_its_choice_and_its_reason(expected):
    (row,) = tl.runs("grid").to_dict("records")
    assert (row["width"], row["status"], row["step"]) == (3, "finished", 2)
    assert "valid/loss" in tl.Run("grid/width=3").reason


@pytest.mark.parametrize("release, name", [("0.2", "imported")])
def test_an_import_scores_and_a_subclass_that_began_there_is_rebuilt(expected):
    assert_has(command(expected["eval"]["command"]), expected["eval"]["result"])
    model = tl.Run("run").load(into=WithZLoss)
    assert model.config.special_logits and model.tokenizer.numbers == tl.load("export").tokenizer.numbers


@pytest.mark.parametrize("release, name", [("0.2", "launched")])
def test_a_launch_keeps_its_history_and_its_result(expected):
    run = tl.Run("run")
    assert (run.status, run.step, run.latest) == ("finished", 3, expected["latest"])
    assert [preview.name for preview in run.previews()] == ["points"]
    assert run.result["notes"] == ("done", [1, 2.5])
    torch.testing.assert_close(run.result["points"], POINTS[:4])


@text_of_the_first_release
def test_another_preset_or_a_dropped_flag_is_still_a_change(name, expected, monkeypatch, call):
    improve_presets(name, monkeypatch)
    before, words = snapshot("run/checkpoints"), expected["train"]
    assert "config.width" in call(*words.replace("--width 8", "").split(), status=2)
    assert "batch_size" in call(*words.replace("--batch-size 2", "").split(), status=2)
    assert "config.max_length" in call(*words.replace("short-brackets", "brackets").split(), status=2)
    assert snapshot("run/checkpoints") == before


TINY = dict(width=8, blocks=1, heads=2, local_heads=1, condition=4, sample_steps=4)


def fit_text(preset, **settings):
    from trainlab.recipes.text.commands import experiment

    return experiment(preset=preset, **TINY).fit(out="run", batch_size=2, log_every=1, **settings)


@text_of_the_first_release
def test_in_python_the_refusal_names_the_preset_that_fits(name, expected, monkeypatch):
    with pytest.raises(ValueError, match="lr") as refusal:
        fit_text("short-brackets", lr=0.5)
    assert "preset=" not in str(refusal.value)  # the preset is not the cause
    improve_presets(name, monkeypatch)
    with pytest.raises(ValueError, match='preset="short-brackets-0.1"'):
        fit_text("short-brackets")
    with stopping_at(STOP + 2, name):
        run = fit_text("short-brackets-0.1")
    assert run.history["train/loss"].tolist() == pytest.approx(expected["losses"], rel=1e-4)


@text_of_the_first_release
def test_a_new_run_keeps_a_preset_that_no_name_gives_any_longer(name, expected, monkeypatch):
    with monkeypatch.context() as patch, stopping_at(STOP, name):
        improve_presets(name, patch)
        command(expected["train"] + " --overwrite")
    with pytest.raises(ValueError, match=r"preset=tl.Run\(out\).preset"):
        fit_text("short-brackets")
    with stopping_at(STOP + 1, name):
        fit_text(tl.Run("run").preset)
    assert len(resumed_losses(expected["train"], name)) == STOP + 2
    assert tl.Run("run").settings["lr"] == 0.0123 and tl.Run("run").changes == []
