"""What holds for every built-in method: its subclasses, its starts, and one way to generate and to report."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from pinning import command
from test_segmentation_research import BRIEF, IGNORE_FULL_MASKS, TINY, write_cases, write_cimd_results

import trainlab as tl
from trainlab.builtin import BUILTINS
from trainlab.recipes.segmentation.commands import evaluate, experiment
from trainlab.recipes.segmentation.diffusion import Diffusion
from trainlab.recipes.segmentation.recipe import Segmentation

PINNED = Path(__file__).with_name("format-1")
SIZES = ["--image-size=8", "--width=4", "--multipliers=1", "--latent-widths=2", "--batch-size=4", "--respacing=2"]
pytestmark = pytest.mark.filterwarnings(IGNORE_FULL_MASKS)
strict = pytest.mark.filterwarnings("error::UserWarning", IGNORE_FULL_MASKS)


@pytest.fixture
def data(tmp_path):
    return write_cases(tmp_path / "data")


@pytest.mark.parametrize("name", BUILTINS)
def test_every_method_generates_and_reports_alike(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PINNED / name, tmp_path / "copy"))
    words = json.loads(Path("expected.json").read_text())["eval"]["command"]
    result, run = command(words), tl.Run(words.split()[1])
    assert result["metrics"] and all(result[metric] == value for metric, value in result["metrics"].items())
    assert result["baselines"] and all(one.keys() <= result["metrics"].keys() for one in result["baselines"].values())

    class Doubled(BUILTINS[name].recipe_class()):
        def generate(self, batch, **options):
            return [super(Doubled, self).generate(batch, **options) for _ in range(2)]

    record = run.directory.record()
    make = import_module(f"trainlab.recipes.{name}.commands").experiment
    data = "prepared" if name == "speech" else record["data"]  # the one run whose data has moved with it
    setup = make(data, run.preset, init_from=run.path, recipe=Doubled, **record["recipe"]["config"])
    assert type(setup.recipe) is Doubled
    examples = [setup.valid[0]] * 3
    for into, lengths in [(None, [2, 1]), (Doubled, [2, 2])]:
        outputs = run.predict(lambda model, batch: model.generate(batch), examples, batch_size=2, into=into)
        assert [len(one) for one in outputs] == lengths


class Weighted(Segmentation):
    def __init__(self, config, factor=1.0):
        super().__init__(config)
        self.factor = factor

    def term_weights(self):
        return super().term_weights() | {"mse": self.factor}


def test_a_recipe_built_from_the_config_alone_is_told_what_it_lacks(data, tmp_path):
    setup = experiment(data, **TINY)
    with pytest.warns(UserWarning, match=r"\(image_mean, image_std\).*recipe=Weighted"):
        run = tl.fit(Weighted(setup.recipe.config, 3.0), setup.train, out=tmp_path / "run", **BRIEF)
    with pytest.warns(UserWarning, match=r"self.factor +3.0 \| 1.0"):
        evaluate(run.path, into=Weighted, samples=1)


@strict
def test_the_returned_run_scores_a_recipe_that_was_changed_by_hand(data, tmp_path):
    setup = experiment(data, recipe=Weighted, **TINY)
    setup.recipe.unet = torch.nn.Module()
    setup.recipe.unet.level = torch.nn.Parameter(torch.tensor(0.9))
    setup.recipe.unet.forward = lambda x, t, label: setup.recipe.unet.level.expand_as(x[:, :1])
    run = setup.fit(out=tmp_path / "run", **BRIEF)
    assert evaluate(run, samples=1, respacing="3")["metrics"]["hm_iou"] == 1
    assert setup.recipe.config.respacing == "2"
    with pytest.raises(ValueError, match="unet.* had been changed"):
        evaluate(run.path, into=Weighted)


@strict
def test_a_subclass_trains_resumes_scores_samples_and_forks_by_its_name(data, tmp_path, call, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("all_marked.py").write_text(
        "from trainlab.recipes.segmentation.recipe import Segmentation\n"
        "class Marked(Segmentation):\n"
        "    def sampler(self, predictor, diffusion, noise, generator):\n"
        "        return noise * 0 + 1\n"
    )
    sizes = [*SIZES, "--out=run"]
    named = ["--recipe", "all_marked.py:Marked"]
    for steps in (1, 2):
        assert (
            call("train", "segmentation", "--data", data, *sizes, *named, "--steps", steps, "--json")["step"] == steps
        )
    assert "--recipe file.py:Marked" in call("eval", "run", status=2)
    assert call("eval", "run", *named, "--json")["metrics"]["hm_iou"] == 1
    assert call("sample", tl.Run("run").export("export"), *named, "--data", data, "--out", "masks", "--json")[
        "examples"
    ]
    assert "names no data" in call("eval", "export", *named, status=2)
    assert "one set of weights" in call("eval", "export", *named, "--data", data, "--which", "best", status=2)
    assert "not a subclass" in call("sample", "run", "--recipe", "json:JSONDecoder", "--out", "x", status=2)

    with pytest.raises(ValueError, match="recipe=Marked"):
        tl.Run("run").fork("child", steps=3)
    child = tl.Run("run").fork("child", steps=3, recipe=sys.modules.pop("all_marked").Marked)
    grandchild = child.fork("grandchild", steps=4, dropout=0.5)
    assert grandchild.directory.record()["recipe"]["config"]["dropout"] == 0.5
    assert evaluate(grandchild)["metrics"]["hm_iou"] == 1


@pytest.fixture
def imported(tmp_path):
    write_cimd_results(tmp_path / "results")
    return tl.import_checkpoint(
        "segmentation", tmp_path / "results", tmp_path / "imported", image_size=8, norm_groups=2
    )


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_start_that_experiment_has_not_seen_is_compared(data, imported, tmp_path, file):
    setup = experiment(data, init_from=imported, noise_schedule="cosine", respacing="2")
    assert not setup.fit(out=tmp_path / "meant", **BRIEF).warnings
    other = shutil.copytree(imported, tmp_path / "other")
    setup = experiment(data, init_from=imported, noise_schedule="cosine", respacing="2")
    with pytest.warns(UserWarning, match="has noise_schedule='linear', and this recipe has not"):
        setup.fit(out=tmp_path / "unseen", init_from=other / file, **BRIEF)


@strict
def test_a_run_resumes_and_hands_the_model_on_after_its_import_is_deleted(data, imported, tmp_path, call):
    words = ["train", "segmentation", "--data", data, "--respacing=2", "--batch-size=2", "--json"]
    call(*words, "--init-from", imported, "--out", tmp_path / "first", "--steps=1")
    shutil.rmtree(imported)
    assert call(*words, "--init-from", imported, "--out", tmp_path / "first", "--steps=2")["step"] == 2
    call(*words, "--init-from", tmp_path / "first", "--out", tmp_path / "second", "--steps=1")
    assert tl.Run(tmp_path / "second").load().config == tl.Run(tmp_path / "first").load().config


def test_a_field_that_a_run_lacks_is_a_change_only_away_from_its_default(tmp_path, monkeypatch, call):
    monkeypatch.chdir(shutil.copytree(PINNED / "text", tmp_path / "copy"))
    words = json.loads(Path("expected.json").read_text())["train"].split()
    assert "floor_gaps" not in tl.Run("run").directory.record()["recipe"]["config"]
    refusal = call(*words, "--floor-gaps", status=2)
    assert "config.floor_gaps" in refusal and "config.special_logits" not in refusal


class Shorter(Segmentation):
    length = 50

    def build_schedule(self):
        return Diffusion.from_betas(torch.linspace(0.001, 0.2, self.length))


@strict
def test_another_class_or_an_edited_one_is_named(data, tmp_path, monkeypatch):
    class Sampler(Shorter):
        def sampler(self, predictor, diffusion, noise, generator):
            return torch.ones_like(noise)

    run = experiment(data, recipe=Shorter, heads=2, **TINY).fit(out=tmp_path / "run", **BRIEF)
    assert type(run.load()) is Shorter and run.load() is not run.load()
    assert evaluate(run.path, into=Sampler, samples=1)["metrics"]["hm_iou"] == 1
    with pytest.warns(UserWarning, match="Shorter . Segmentation, which does not inherit"):
        evaluate(run.path, into=Segmentation, samples=1)
    with pytest.warns(UserWarning) as said:
        experiment(data, init_from=run.path, **TINY).fit(out=tmp_path / "tuned", **BRIEF)
    about_masks, about_class, about_heads = (str(warning.message) for warning in said)
    assert "nearly all foreground" in about_masks and "your Shorter" in about_class and "has heads=2" in about_heads

    monkeypatch.setattr(Shorter, "length", 60)
    with pytest.warns(UserWarning, match="Shorter.length +50 +. 60"):
        evaluate(run, samples=1)
    monkeypatch.setattr(Shorter, "build_schedule", lambda self: Diffusion.named("cosine", 50))
    with pytest.warns(UserWarning, match="code of Shorter.build_schedule"):
        evaluate(run.path, into=Sampler, samples=1)


@pytest.mark.parametrize("length", [50, 4000])
def test_a_schedule_that_is_assigned_trains_on_all_its_steps_and_is_not_lost(data, tmp_path, length):
    setup = experiment(data, **TINY)
    setup.recipe.diffusion = Diffusion.named("cosine", length)
    torch.manual_seed(0)
    assert 0.9 * length < setup.recipe.times.draw(500, torch.device("cpu"))[0].max() < length
    run = setup.fit(out=tmp_path / "run", **BRIEF)
    with pytest.raises(ValueError, match="schedule_summary.* had been changed"):
        evaluate(run.path)


def test_a_stock_term_may_be_left_out(data):
    class WithoutKl(Segmentation):
        def loss_terms(self, batch, prediction):
            return {"mse": super().loss_terms(batch, prediction)["mse"]}

    setup = experiment(data, recipe=WithoutKl, **TINY)
    loss = setup.recipe.loss(setup.recipe.collate([setup.train[0]]))
    assert loss.value == loss.logs["mse"] and "kl" not in loss.logs


@strict
def test_a_run_keeps_the_conventions_of_a_start_that_has_been_deleted(data, tmp_path, call):
    experiment(data, up_heads=2, **TINY).fit(out=tmp_path / "start", **BRIEF)
    words = ["train", "segmentation", "--data", data, *SIZES, "--init-from", tmp_path / "start", "--json"]
    call(*words, "--out", tmp_path / "run", "--steps=1")
    shutil.rmtree(tmp_path / "start")
    assert call(*words, "--out", tmp_path / "run", "--steps=2")["step"] == 2
    assert tl.Run(tmp_path / "run").load().config.up_heads == 2
