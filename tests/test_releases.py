"""What release 0.1.0 wrote still opens, scores and resumes, with the commands that made it. See `pinning.py`."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from pinning import CLASSES, STOP, command, stopping_at
from toys import snapshot

import trainlab as tl

PINNED = Path(__file__).with_name("format-1")
every_recipe = pytest.mark.parametrize("recipe", CLASSES)


@pytest.fixture
def expected(recipe, tmp_path, monkeypatch):
    """What the release answered. The test runs in a copy of what it wrote."""
    monkeypatch.chdir(shutil.copytree(PINNED / recipe, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def flat(result, prefix=""):
    found = {}
    for name, value in result.items():
        found |= flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return {name: value for name, value in found.items() if name not in ("data", "skipped")}  # a path and a list


def improve_presets(recipe, monkeypatch):
    """As a later release might: other values for the arguments of `fit`, and for a field of the config."""
    presets = import_module(f"trainlab.recipes.{recipe}.config").presets
    field = {"segmentation": "dropout", "portrait": "pixel_weight"}.get(recipe, "weight_decay")
    for table in (presets.table, presets.variants):
        for name, (config, settings) in table.items():
            monkeypatch.setitem(table, name, (config | {field: 0.123}, settings | {"lr": 0.0123, "warmup": 7}))


def resumed_losses(words, recipe):
    with stopping_at(STOP + 2, recipe) as out:
        command(words)
    return tl.Run(out).history["train/loss"].tolist()


@every_recipe
def test_a_run_and_its_export_open_and_score(recipe, expected):
    run = tl.Run(expected["eval"]["command"].split()[1])
    assert (run.status, run.step, run.reason) == ("stopped", STOP, None)
    assert run.history["train/loss"].tolist() == expected["losses"][:STOP]
    torch.testing.assert_close(tl.load("export").state_dict(), run.load().state_dict(), rtol=0, atol=0)
    scores = flat(command(expected["eval"]["command"]))
    for name, value in flat(expected["eval"]["result"]).items():
        assert scores[name] == (pytest.approx(value, rel=1e-3, abs=1e-6) if isinstance(value, float) else value), name


@every_recipe
@pytest.mark.parametrize("improved", [False, True])
def test_a_run_resumes_with_the_releases_losses(recipe, expected, improved, monkeypatch):
    if improved:
        improve_presets(recipe, monkeypatch)
    assert resumed_losses(expected["train"], recipe) == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("recipe", ["text", "speech"])
def test_prepared_data_opens_and_trains(recipe, expected):
    assert flat(command(f"check {recipe} --data prepared")) == pytest.approx(flat(expected["check"]))
    preset = "short-brackets" if recipe == "text" else "demo"
    loss = command(f"{expected['on_prepared']['command']} --preset {preset}-0.1")["metrics"]["train/loss"]
    assert loss == pytest.approx(expected["on_prepared"]["loss"], rel=1e-4)


@pytest.mark.parametrize("recipe", ["text"])
def test_another_preset_or_a_dropped_flag_is_still_a_change(recipe, expected, monkeypatch, call):
    improve_presets(recipe, monkeypatch)
    before, words = snapshot("run/checkpoints"), expected["train"]
    assert "config.width" in call(*words.replace("--width 8", "").split(), status=2)
    assert "batch_size" in call(*words.replace("--batch-size 2", "").split(), status=2)
    assert "config.max_length" in call(*words.replace("short-brackets", "brackets").split(), status=2)
    assert snapshot("run/checkpoints") == before


TINY = dict(width=8, blocks=1, heads=2, local_heads=1, condition=4, sample_steps=4)


def fit_text(preset, **settings):
    from trainlab.recipes.text.commands import experiment

    return experiment(preset=preset, **TINY).fit(out="run", batch_size=2, log_every=1, **settings)


@pytest.mark.parametrize("recipe", ["text"])
def test_in_python_the_refusal_names_the_preset_that_fits(recipe, expected, monkeypatch):
    with pytest.raises(ValueError, match="lr") as refusal:
        fit_text("short-brackets", lr=0.5)
    assert "preset=" not in str(refusal.value)  # the preset is not the cause
    improve_presets(recipe, monkeypatch)
    with pytest.raises(ValueError, match='preset="short-brackets-0.1"'):
        fit_text("short-brackets")
    with stopping_at(STOP + 2, recipe):
        run = fit_text("short-brackets-0.1")
    assert run.history["train/loss"].tolist() == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("recipe", ["text"])
def test_a_new_run_keeps_a_preset_that_no_name_gives_any_longer(recipe, expected, monkeypatch):
    with monkeypatch.context() as patch, stopping_at(STOP, recipe):
        improve_presets(recipe, patch)
        command(expected["train"] + " --overwrite")
    with pytest.raises(ValueError, match=r"preset=tl.Run\(out\).preset"):
        fit_text("short-brackets")
    with stopping_at(STOP + 1, recipe):
        fit_text(tl.Run("run").preset)
    assert len(resumed_losses(expected["train"], recipe)) == STOP + 2
    assert tl.Run("run").settings["lr"] == 0.0123 and tl.Run("run").changes == []
