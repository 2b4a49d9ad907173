"""`run.validate`, `run.predict`, and the recipes' `eval` and `sample`: on one process and on two."""

import json
import shutil
import sys
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from toys import Denoiser, Points, snapshot

import trainlab as tl
from trainlab.engine.base.processes import Group
from trainlab.engine.launch import batches
from trainlab.engine.launch.calls import call_on_ranks
from trainlab.engine.launch.job_pickle import pack, unpack
from trainlab.engine.store.reader import RunReader

PINNED = Path(__file__).with_name("format-1")
EVERY_OTHER = dict(steps=6, batch_size=4, valid_every=2, save_every=2, keep=3, lr=0.05)


def in_history(run, step, ema=None):
    row = run.rows()[step]
    wanted = (name for name in row if name.startswith("valid/") and ("/ema" in name) == (ema is not None))
    return {name: row[name] for name in wanted}


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Student(Denoiser):
    """Its loss depends on all that a checkpoint holds, and on the step. The teacher moves from `follows_from` on."""

    def __init__(self, follows_from=1):
        super().__init__()
        self.teacher, self.counter, self.follows_from = nn.Linear(4, 4), Counter(), follows_from
        self.guess = lambda batch: self.net(batch)  # in a copy of the recipe, this would use the original's weights

    def frozen_modules(self):
        return [self.teacher]

    def loss(self, batch):
        error = self.guess(batch + torch.randn_like(batch)) - self.teacher(batch)
        return tl.Loss(error.square().mean(), logs={"count": self.counter.count, "step": tl.progress().step})

    def collect(self, batch):
        return batch

    def summarize(self, collected):
        return {"examples": len(torch.cat(collected))}

    def after_step(self, notes):
        self.counter.count += 1
        if tl.progress().step >= self.follows_from:
            self.teacher.bias.data += 0.1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    recipe, valid = Student(), Points(11)
    settings = dict(micro_batch=3, seed=5, ema=0.5, precision="bf16")
    return recipe, valid, tl.fit(recipe, Points(), valid, out=tmp_path_factory.mktemp("run"), **EVERY_OTHER, **settings)


def test_validate_equals_the_history_and_changes_nothing(trained):
    recipe, valid, run = trained
    recipe.train()
    files, weights = snapshot(run.path), {name: value.clone() for name, value in recipe.state_dict().items()}
    generator = torch.get_rng_state()
    for step in (2, 4, 6):
        assert run.validate(valid, step) == in_history(run, step)
        assert run.validate(valid, step, ema=0.5) == in_history(run, step, 0.5)
    assert run.validate(valid, 2).items() >= {"valid/examples": 11, "valid/count": 2, "valid/step": 2}.items()
    assert recipe.training and recipe.counter.count == 6 and torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(recipe.state_dict(), weights, rtol=0, atol=0)

    assert tl.Run(run.path).validate(valid, 2, into=(new := Student())) == in_history(run, 2)
    assert torch.equal(new.net[0].weight, run.weights(2)["net.0.weight"]) and not new.training
    assert run.validate(valid, "best") == in_history(run, run.find("best"))
    assert snapshot(run.path) == files


def test_each_step_is_validated_with_the_settings_that_it_had(tmp_path):
    valid = Points(7)
    tl.fit(Denoiser(), Points(), valid, out=tmp_path / "a", **EVERY_OTHER | dict(steps=2, micro_batch=2))
    run = tl.fit(Denoiser(), Points(), valid, out=tmp_path / "a", **EVERY_OTHER | dict(micro_batch=4))
    fork = run.fork(tmp_path / "b", step=2, steps=4)
    for one in (run, fork):
        assert [one.validate(valid, step) for step in (2, 4)] == [in_history(one, step) for step in (2, 4)]


def test_a_helper_that_moved_only_later_needs_a_new_recipe(tmp_path):
    run = tl.fit(Student(follows_from=4), Points(), valid := Points(5), out=tmp_path, **EVERY_OTHER)
    with pytest.raises(ValueError, match=r"teacher.bias after step 2.*into=Student"):
        run.validate(valid, 2)
    assert run.validate(valid, 2, into=Student()) == in_history(run, 2)


def test_a_checkpoint_that_a_live_run_prunes_gives_way_to_the_next(trained, tmp_path):
    copy = shutil.copytree(trained[2].path, tmp_path / "run") / "checkpoints"
    (copy / "step-6").rename(tmp_path / "step-6")
    read = RunReader.weights

    def while_training_goes_on(run, step, **options):
        if step == 4:
            (tmp_path / "step-6").rename(copy / "step-6"), shutil.rmtree(copy / "step-4")
        return read(run, step, **options)

    with mock.patch.object(RunReader, "weights", while_training_goes_on):
        assert tl.Run(copy.parent).validate(trained[1], into=Student()) == in_history(trained[2], 6)


def test_predict(trained):
    recipe, _, run = trained
    points, model = torch.randn(7, 4), run.load(2, ema=0.5, into=Student())
    found = run.predict(lambda model, batch: {"y": model.net(batch)}, points, 2, ema=0.5, batch_size=3)
    assert [len(one["y"]) for one in found] == [3, 3, 1] and not found[0]["y"].requires_grad
    torch.testing.assert_close(torch.cat([one["y"] for one in found]), model.net(points))
    assert torch.equal(run.predict(lambda model, _: model.net[0].bias, [0], 2, ema=0.5)[0], model.net[0].bias)

    def noise(**options):
        return run.predict(lambda _, batch: (batch.tolist(), np.random.rand()), range(3), batch_size=2, **options)

    assert [numbers for numbers, _ in noise()] == [[0, 1], [2]] and noise() == noise()
    assert len({value for _, value in noise() + noise(seed=1)}) == 4


def test_a_built_in_run_needs_no_into():
    run = tl.Run(PINNED / "text/run")
    assert run.predict(lambda _, batch: batch["lengths"].tolist(), [[0, 1], [0]]) == [[2, 1]]
    assert run.predict(lambda model, numbers: len(model.sample(len(numbers))), range(3), batch_size=2) == [2, 1]
    assert run.validate([[0, 1], [0, 0, 1, 1]]).keys() >= {"valid/loss", "valid/bits_per_token"}


def test_bad_arguments_are_refused_before_any_launch(trained):
    _, valid, run = trained
    refusals = {
        "into=Student": lambda: tl.Run(run.path).validate(valid, processes=2),
        "data is empty": lambda: run.validate([], processes=2),
        r"no average ema=0.9.*0\.5": lambda: run.validate(valid, ema=0.9, processes=2),
        "no checkpoint 3": lambda: run.validate(valid, 3, processes=2),
        "do not fit": lambda: run.validate(valid, into=Denoiser(8), processes=2),
        "processes": lambda: run.validate(valid, processes=0),
        "cannot be called": lambda: run.predict(valid, len, processes=2),
        "batch_size": lambda: run.predict(max, valid, batch_size=0, processes=2),
        "cannot be joined": lambda: run.predict(max, [torch.ones(1), torch.ones(2)], processes=2),
    }
    for message, refused in refusals.items():
        with pytest.raises(ValueError, match=message):
            refused()


def test_predict_on_two_processes(trained):
    @dataclass
    class Drawn:  # as if defined in a cell
        values: torch.Tensor
        count: int

    def draw(model, batch):
        return Drawn(model.guess(batch) + model.teacher(torch.randn_like(batch)), model.counter.count)

    alone, shared = (trained[2].predict(draw, Points(9), 4, batch_size=2, processes=n) for n in (1, 2))
    assert [(type(one), one.count) for one in shared] == [(Drawn, 4)] * 5
    torch.testing.assert_close([one.values for one in shared], [one.values for one in alone])


MINE = """
import torch, trainlab as tl

class Mean(tl.Recipe):
    def __init__(self, noise=1.0):
        super().__init__()
        self.mean, self.noise = torch.nn.Parameter(torch.zeros(())), noise

    def loss(self, batch):
        return (batch + self.noise * torch.randn_like(batch) - self.mean).square().mean()

def make(noise: float = 1.0):
    return Mean(noise), torch.randn(8), torch.randn(9)

def seeded():
    return tl.Experiment(*make(), {"seed": 7})

def forwarding(seed: int = 3):
    return tl.Experiment(Mean(), torch.randn(8), torch.randn(9) + seed, {"seed": seed})

def stages():
    return tl.Stages({name: lambda before, n=n: tl.Experiment(Mean(n), torch.ones(8), torch.ones(5) * n)
                      for n, name in enumerate("ab")})

def unvalidated():
    return make()[:2]
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "scored.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield ["--steps=4", "--batch-size=2", "--save-every=2", "--valid-every=2", "--keep=2", "--out=run"]
    sys.modules.pop("scored", None)


def test_eval_takes_a_recipe_of_ones_own(mine, call):
    call("train", "scored.py:make", "--noise=0.5", "--seed=3", "--ema=0.5", *mine)
    run, words = tl.Run("run"), ["eval", "run", "--recipe", "scored:make", "--noise=0.5"]
    assert call(*words, "--json") == in_history(run, 4) and "differs" not in call(*words)
    assert call(*words, "--which=2", "--ema=0.5", "--processes=2", "--json") == pytest.approx(in_history(run, 2, 0.5))
    assert "noise" in call(*words[:-1]).partition("Is a flag missing?")[2]
    assert "--recipe file.py:function" in call("eval", "run", status=2)
    assert "predict" in call("sample", "run", status=2)
    for target, message in {"scored:Mean": "not a function", "scored:unvalidated": "no validation data"}.items():
        assert message in call("eval", "run", "--recipe", target, status=2)


@pytest.mark.parametrize("words", ["seeded", "forwarding", "forwarding --seed=4", "stages"])
def test_eval_builds_the_experiment_as_train_did(mine, call, words):
    name, *flags = words.split()
    call("train", f"scored:{name}", *flags, *mine)
    for folder in ["run", *Path("run").glob("stages/*/")]:
        assert call("eval", folder, f"--recipe=scored:{name}", "--json") == in_history(tl.Run(folder), 4)


COMMANDS = {
    "segmentation": (dict(samples=48, limit=6), dict(samples=48, limit=6)),
    "text": (dict(samples=7, draws=2, limit=8), dict(samples=7)),
    "speech": (dict(data="prepared", split="all", samples=2), dict(data="prepared", limit=7)),
    "image": (dict(split="all", limit=14), dict(split="all", limit=7)),
    "portrait": (dict(limit=7, adapt_steps=1), {}),
}
PATCHES = {  # small batches; and masks that show their noise, where the stored run would draw empty ones
    "segmentation.recipe.ddpm": lambda predictor, diffusion, noise, generator: noise,
    "text.scoring._rows_at_once": lambda _: 3,
    **{f"speech.{part}.CLIPS_AT_ONCE": 5 for part in ("scoring", "commands")},
    **{f"{part}.rows_at_once": lambda _: 3 for part in ("image.scoring", "image.commands")},
    **{f"{part}.rows_at_once": lambda _: 3 for part in ("portrait.scoring", "portrait.driving")},
}


def evaluate_and_sample(folder, recipe, out, processes=1):
    """Both commands on a stored run, in several batches each."""
    commands, (scoring, sampling) = import_module(f"trainlab.recipes.{recipe}.commands"), COMMANDS[recipe]
    with chdir(folder / recipe), ExitStack() as patches:
        for name, value in PATCHES.items():
            patches.enter_context(mock.patch(f"trainlab.recipes.{name}", value))
        run = tl.Run("run/stages/full" if recipe == "portrait" else "run")
        result = commands.sample(run, out, processes=processes, **sampling)
        return commands.evaluate(run, processes=processes, **scoring), json.dumps(result).replace(f"/{out}", "")


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, trained):
    """One launch, whose ranks all call each command, as they would under torchrun."""
    folder = shutil.copytree(PINNED, tmp_path_factory.mktemp("stored") / "runs")
    path, threads = trained[2].path, torch.get_num_threads()

    def everything(group):
        torch.set_num_threads(threads)
        found = {recipe: evaluate_and_sample(folder, recipe, "shared", 2) for recipe in COMMANDS}
        found["validated"] = [tl.Run(path).validate(Points(n), 4, into=Student(), processes=2) for n in (11, 1)]
        return found | {"held": group.gather(list(batches.map_batches(abs, range(3), group)))}

    return folder, call_on_ranks(everything, 2)


def test_validation_on_two_processes_counts_each_example_once(on_two_ranks, trained):
    run, (whole, single) = trained[2], on_two_ranks[1]["validated"]
    assert whole == pytest.approx(in_history(run, 4)) and single == pytest.approx(run.validate(Points(1), 4))
    assert on_two_ranks[1]["held"] == [[0, 1, 2], []]


@pytest.mark.parametrize("recipe", COMMANDS)
def test_scores_and_files_do_not_depend_on_the_processes(on_two_ranks, recipe, monkeypatch):
    def after_the_journey(function, processes):
        with pack(function) as file:  # all that a command sends to its ranks must survive being sent
            return unpack(file.fileno())(Group(torch.device("cpu")))

    folder, shared = on_two_ranks
    monkeypatch.setattr(batches, "call_on_ranks", after_the_journey)
    assert evaluate_and_sample(folder, recipe, "alone") == shared[recipe]
    assert contents(folder / recipe / "alone") == contents(folder / recipe / "shared") != {}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("eval text/run --judge ./nobody", "not a folder"),
        ("sample text/run --span 2", "span is for mode=mdm"),
        ("eval image/run --reference small.npz", "has 2 features"),
        ("eval speech/run --data speech/prepared --split all --judge any", "needs transcripts"),
        ("sample segmentation/run --out small.npz", "small.npz"),
    ],
)
def test_a_commands_bad_input_is_refused_before_the_launch(call, tmp_path, monkeypatch, words, named):
    monkeypatch.chdir(shutil.copytree(PINNED, tmp_path / "runs"))
    monkeypatch.setattr(batches, "call_on_ranks", None)
    np.savez("small.npz", mu=np.zeros(2), sigma=np.eye(2))
    assert named in call(*words.split(), "--processes=2", status=2)
