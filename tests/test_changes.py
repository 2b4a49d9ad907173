"""A changed call never passes for the old one, and an unchanged one always resumes."""

import importlib
import json
import shutil
import sys
import threading
import warnings
from argparse import Namespace
from collections import ChainMap, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from test_compatibility import POINTS, SETTINGS, Line
from torch import nn
from toys import Denoiser, Points, assert_identical, snapshot

import trainlab as tl
from trainlab.engine.base.files import read_json
from trainlab.engine.store import probe

CELL = """
import argparse, enum, numpy as np, torch, trainlab as tl
from diffusers import DDIMScheduler, DDPMScheduler
from torch import nn

class Norm(enum.Enum):
    L1 = 1
    L2 = 2

args = argparse.Namespace(late_weight=0.1, out="here")
SECRET, CORPUS, SHOWN = "hf_" + "AbCd" * 9, "to be or not to be " * 50_000, 4

class Toy(tl.Recipe):
    def __init__(self):
        super().__init__()
        dict(token=SECRET, password="swordfish", size=len(CORPUS))
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2))
        self.scheduler = DDPMScheduler(beta_schedule="linear")
        self.norm, self.scale, self._shift = Norm.L2, np.float32(0.5), 0.25
        self.mask, self.options, self.shown = torch.tensor([1.0, 2.0]), {"decay": 0.01}, SHOWN
        self.seen = []

    def loss(self, x):
        noisy = self.scheduler.add_noise(x, noise := torch.randn_like(x), torch.randint(1000, (len(x),)))
        error = (self.net(noisy) * self.mask - noise + self._shift).abs() ** self.norm.value
        error = torch.distributions.Normal(error, 1e-3).sample() * 0 + error
        self.seen.append(len(x))
        return self.scale * error.mean() * (args.late_weight if tl.progress().step > 100 else 1)

    def optimizers(self, lr):
        return torch.optim.AdamW(self.parameters(), lr, weight_decay=self.options["decay"])

    def evaluate(self, x):
        return {"size": x.abs().mean()}

    def sample(self):
        return self.net(torch.randn(self.shown, 2))

recipe, data = Toy(), torch.arange(200.0).view(100, 2) / 100
run = tl.fit(recipe, data[:90], data[90:], out=OUT, steps=4, **MORE)
"""


def run_cell(out, *edit, **more):
    assert not edit or edit[0] in CELL
    namespace = {"__name__": "__main__", "OUT": out, "MORE": more}
    file = out.with_name(f"cell-{len(list(out.parent.glob('cell-*')))}.py")
    file.write_text(CELL.replace(*edit) if edit else CELL)
    exec(compile(file.read_text(), file, "exec"), namespace)
    return namespace


@pytest.fixture
def out(tmp_path):
    assert len(run_cell(tmp_path / "run")["recipe"].seen) == 4 + 1  # the steps and the validation, and no probe
    return tmp_path / "run"


def after_building(line):
    return "\nrun = ", f"\n{line}\nrun = "


@pytest.mark.parametrize(
    "edit, named",
    [
        (("late_weight=0.1", "late_weight=0.2"), r"args.late_weight +0.1 +\| 0.2"),
        (after_building("recipe.norm = Norm.L1"), r"self.norm +Norm.L2 = 2 +\| Norm.L1"),
        (after_building("recipe.scale = np.float32(0.6)"), "self.scale"),
        (after_building("recipe._shift = 0.5"), "self._shift"),
        (after_building("recipe.options['decay'] = 0.1"), r"self.options\['decay'\] +0.01 +\| 0.1"),
        (after_building("recipe.mask[0] = 3"), "(?s)loss on fixed examples.*self.mask"),
        (after_building("recipe.net.append(nn.Tanh())"), "loss on fixed examples"),
        (after_building("recipe.net[0].register_forward_hook(lambda m, i, o: o.relu())"), "loss on fixed examples"),
        (after_building("recipe.net[0].bias.register_hook(lambda g: 2 * g)"), "backward hook"),
        (after_building("recipe.scheduler = DDIMScheduler()"), r"DDPMScheduler +\| DDIMScheduler"),
        (after_building("recipe.scheduler.alphas_cumprod **= 2"), "loss on fixed examples"),
        (("    def sample", "    def after_step(self, notes): pass\n    def sample"), "methods of Toy"),
        (after_building("recipe = type('Toy', (Toy,), {'after_step': lambda *_: 0})()"), "methods of the recipe"),
        (("not to be", "not to see"), "CORPUS"),
    ],
)
def test_an_edit_is_refused_briefly_and_touches_nothing(out, edit, named):
    before = snapshot(out)
    with pytest.raises(ValueError, match=named) as refusal:
        run_cell(out, *edit)
    assert len(str(refusal.value)) < 1500 and snapshot(out) == before


@pytest.mark.parametrize(
    "edit",
    [
        ("torch.randn(self.shown, 2)", "torch.rand(self.shown, 2)"),
        ("    def sample", "    def previews(self, x): return {'a': tl.Text(self.sample())}\n    def sample"),
        ('out="here"', 'out="there"'),
        after_building("recipe.shown = 9"),
        after_building("recipe.eval()"),
        after_building("recipe.net[0].register_forward_hook(lambda m, i, o: None)"),
    ],
)
def test_what_training_never_reaches_may_change_in_silence(out, edit):
    with warnings.catch_warnings(action="error"):
        assert run_cell(out, *edit, micro_batch=4)["run"].changes == []


def test_an_edit_that_only_the_probe_sees_can_be_allowed(out):
    edit = "\nrun = ", "\nrecipe.net.append(nn.Tanh())\nrun = "
    longer = edit[0] + CELL.partition(edit[0])[2], edit[1] + CELL.partition(edit[0])[2].replace("steps=4", "steps=5")
    assert run_cell(out, *longer, allow_changes=True)["run"].changes[0]["what"] == "loss on fixed examples"
    assert run_cell(out, *longer)["run"].step == 5


def test_no_string_of_the_users_is_stored(out):
    run_cell(out, '"AbCd"', '"EfGh"', allow_changes=True)
    stored = b"".join(snapshot(out).values())
    assert b"def loss" in stored and not any(text in stored for text in (b"AbCd", b"EfGh", b"swordfish", b"not to be"))


def test_edited_validation_gets_a_warning(out):
    with pytest.warns(UserWarning, match=r"Validation has changed \(Toy.evaluate\)"):
        run_cell(out, "x.abs().mean()", "x.abs().max()")


@pytest.mark.parametrize(
    "line, which, is_compared",
    [
        ("data *= 255", ["train", "valid"], False),
        ("data[95, 0] = 7", ["valid"], True),
        ("data[0] = 7", ["train"], True),
    ],
)
def test_other_data_is_warned_of_and_recorded_once(out, line, which, is_compared):
    for _ in range(2):
        with pytest.warns(UserWarning, match="The data in") as heard:
            run = run_cell(out, *after_building(line))["run"]
    assert [change["what"] for change in run.changes] == [f"data of {name}" for name in which]
    assert ("could therefore not be compared" in str(heard[0].message)) != is_compared


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "own_losses.py").write_text(source)
        sys.modules.pop("own_losses", None)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("own_losses", None)


class Importing(Denoiser):
    def loss(self, batch):
        import own_losses

        return own_losses.weigh(super().loss(batch).value, tl.progress().step)


def test_an_edit_of_a_module_is_named_although_it_acts_only_later(tmp_path, own_module):
    own_module("def weigh(loss, step): return loss if step < 100 else 2 * loss")
    tl.fit(Importing(), Points(), out=tmp_path / "run", steps=2)
    own_module("def weigh(loss, step): return loss if step < 100 else 3 * loss")
    with pytest.raises(ValueError, match="code of own_losses.weigh"):
        tl.fit(Importing(), Points(), out=tmp_path / "run", steps=2)


def test_workers_refuse_to_train_other_than_what_the_caller_has_and_the_old_run_stays(tmp_path, own_module):
    own_module("WEIGHT = 1\ndef weigh(loss, step): return WEIGHT * loss")
    weights = tl.fit(Importing(), Points(), out=tmp_path / "run", steps=2).weights()
    sys.modules["own_losses"].WEIGHT = 2
    with pytest.raises(tl.RunFailed, match="(?s)is kept.*where the caller gets.*import modules afresh"):
        tl.fit(Importing(), Points(), out=tmp_path / "run", steps=2, processes=2, overwrite=True)
    assert tl.Run(tmp_path / "run").status == "finished"
    assert_identical(tl.Run(tmp_path / "run").weights(), weights)


class Annealed(Denoiser):
    def __init__(self):
        super().__init__()
        self.beta = 0.0

    def loss(self, batch):
        return super().loss(batch).value * (1 + self.beta)


def test_an_attribute_that_a_callback_anneals_is_no_edit_and_hides_none(tmp_path):
    class Anneal(tl.Callback):
        def before_step(self, training):
            training.recipe.beta = training.step / 10

    with warnings.catch_warnings(action="error"):
        for steps in (3, 5):
            tl.fit(Annealed(), Points(), out=tmp_path, steps=steps, callbacks=[Anneal()])
    (edited := Annealed()).net.append(nn.Tanh())
    with pytest.raises(ValueError, match="loss on fixed examples"):
        tl.fit(edited, Points(), out=tmp_path, steps=7, callbacks=[Anneal()])


@pytest.mark.parametrize("increment", [0.1, torch.tensor(0.1)])
def test_state_that_no_checkpoint_holds_is_named_and_still_resumes(tmp_path, increment):
    class Drifting(Annealed):
        def after_step(self, notes):
            self.beta = self.beta + increment

    tl.fit(Drifting(), Points(), out=tmp_path, steps=3)
    with pytest.warns(UserWarning) as heard:
        assert tl.fit(Drifting(), Points(), out=tmp_path, steps=5).step == 5
    assert "changed self.beta, which no checkpoint holds" in str(heard[-1].message)


def test_a_counter_that_matters_only_later_and_a_replay_buffer_are_named_at_a_resume(tmp_path):
    class Late(Denoiser):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def loss(self, batch):
            self.calls += 1
            return super().loss(batch * (1 + (self.calls > 50)))

    class Replaying(Denoiser):
        def __init__(self):
            super().__init__()
            self.earlier = deque(maxlen=3)

        def loss(self, batch):
            self.earlier.append(batch)
            return super().loss(self.earlier[0])

    for kind, name in ((Late, "self.calls"), (Replaying, "self.earlier")):
        tl.fit(kind(), Points(), out=tmp_path / name, steps=3)
        with pytest.warns(UserWarning) as heard:
            tl.fit(kind(), Points(), out=tmp_path / name, steps=5)
        assert f"changed {name}" in str(heard[-1].message)


class Lazy(Denoiser):
    """Its options act only at a step that the run has not reached."""

    def __init__(self, options, read, gamma=0.5):
        super().__init__()
        self.options, self.read = options, read
        self.decay = torch.optim.lr_scheduler.StepLR(torch.optim.Adam(self.parameters()), 100, gamma)

    def loss(self, batch):
        return super().loss(batch * (self.read(self.options) if tl.progress().step > 100 else 1))

    def optimizers(self, lr):
        return tl.Phase(self.decay.optimizer, scheduler=self.decay)


@pytest.mark.parametrize(
    "make",
    [
        lambda value: Lazy(Namespace(scale=value), lambda options: getattr(options, "scale", 1)),
        lambda value: Lazy(Namespace(scale=value), lambda options: max(vars(options).values())),
        lambda value: Lazy(ChainMap({"scale": value}), lambda options: options["scale"]),
        lambda value: Lazy(1, float, gamma=value),
    ],
)
def test_an_option_that_acts_only_later_is_compared(tmp_path, make):
    for _ in range(2):
        tl.fit(make(0.1), Points(), out=tmp_path, steps=2)
    with pytest.raises(ValueError, match=r"0.1\]? +\| \[?0.9"):
        tl.fit(make(0.9), Points(), out=tmp_path, steps=2)


def test_the_probe_uses_up_no_iterator_and_no_global_count(tmp_path):
    namespace = {"__name__": "__main__", "Denoiser": Denoiser}
    exec(
        "N = 0\nclass Counting(Denoiser):\n def loss(s, x):\n  global N\n  N += 1\n  return super().loss(x)",
        namespace,
    )
    tl.fit(namespace["Counting"](), Points(), out=tmp_path / "a", steps=6, save_every=1)
    assert namespace["N"] == 6

    class Feeding(Denoiser):
        def loss(self, batch):
            return super().loss(batch + next(self.shifts))

    (recipe := Feeding()).shifts = iter(range(99))
    for steps in (3, 6):
        tl.fit(recipe, Points(), out=tmp_path / "b", steps=steps, save_every=1)
    assert next(recipe.shifts) == 6


@pytest.mark.parametrize("factor, outcome", [(1.01, pytest.warns(UserWarning)), (2, pytest.raises(ValueError))])
def test_on_another_device_a_small_difference_only_warns(tmp_path, monkeypatch, factor, outcome):
    class Quiet(Denoiser):
        def loss(self, batch):
            return self.net.eval()(batch).square().mean()

    with monkeypatch.context() as patch:
        patch.setattr(probe, "_conditions", lambda device: {"device": "a GPU"})
        tl.fit(Quiet(), Points(), out=tmp_path, steps=2)
    (recipe := Quiet()).net.register_forward_hook(lambda module, inputs, output: output * factor)
    with outcome:
        tl.fit(recipe, Points(), out=tmp_path, steps=3)


def test_a_constant_that_differs_is_named_and_the_checkpoints_is_kept(tmp_path):
    def normalised(mean):
        (recipe := Denoiser()).register_buffer("mean", torch.tensor(mean))
        recipe.norm = nn.BatchNorm1d(4)
        recipe.net.insert(0, recipe.norm)
        return recipe

    tl.fit(normalised(1.0), Points(), out=tmp_path, steps=2)
    with pytest.warns(UserWarning, match="^mean in this recipe differs"):
        assert tl.fit(normalised(2.0), Points(), out=tmp_path, steps=3).weights()["mean"] == 1


def test_init_from_may_go_but_may_not_be_retrained(tmp_path):
    def fit_on(steps):
        return tl.fit(Denoiser(), Points(), out=tmp_path / "tuned", steps=steps, init_from=tmp_path / "base")

    tl.fit(Denoiser(), Points(), out=tmp_path / "base", steps=2), fit_on(2)
    tl.fit(Denoiser(), Points(), out=tmp_path / "base", steps=2, overwrite=True), fit_on(3)
    tl.fit(Denoiser(), Points(), out=tmp_path / "base", steps=2, seed=1, overwrite=True)
    with pytest.raises(ValueError, match="weights of init_from"):
        fit_on(4)
    shutil.rmtree(tmp_path / "base")
    assert fit_on(4).step == 4


def test_a_built_in_recipe_that_was_changed_needs_into(tmp_path):
    from trainlab.recipes.text.commands import experiment

    def setup(is_changed):
        made = experiment(preset="short-brackets", width=8, blocks=1, heads=2, local_heads=1, sample_steps=2)
        if is_changed:
            next(module for module in made.recipe.modules() if type(module) is nn.GELU).forward = torch.relu
        return made

    run = setup(True).fit(out=tmp_path / "run", steps=1, batch_size=2)
    for load in (run.load, lambda: tl.load(run.export(tmp_path / "export")), lambda: tl.Run(run.path).replay(1)):
        with pytest.raises(ValueError, match="forward had been changed"):
            load()
    assert run.load(into=setup(True).recipe)
    with pytest.raises(ValueError, match="changes to the built-in recipe"):
        setup(False).fit(out=tmp_path / "run", steps=2, batch_size=2)


class Around(tl.Recipe):
    def __init__(self, net):
        super().__init__()
        self.model = net

    def loss(self, batch):
        return self.model(batch).square().mean()


def test_overwrite_takes_a_network_back_even_inside_a_new_recipe(tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    first = tl.fit(Around(net), Points(), out=tmp_path, steps=5, lr=0.1).weights()
    with warnings.catch_warnings(action="error"):
        assert_identical(tl.fit(Around(net), Points(), out=tmp_path, steps=5, lr=0.1, overwrite=True).weights(), first)


def test_a_trained_recipe_that_cannot_be_taken_back_is_warned_of(tmp_path):
    tl.fit(recipe := Denoiser(), Points(), out=tmp_path / "a", steps=2)
    with pytest.warns(UserWarning, match="already trained by .*/a, and the new run starts from those weights"):
        tl.fit(recipe, Points(), out=tmp_path / "b", steps=2)
    (tmp_path / "b/initial.safetensors").unlink()  # as for a large model
    with pytest.warns(UserWarning, match="cannot be taken back"):
        tl.fit(recipe, Points(), out=tmp_path / "b", steps=2, overwrite=True)


def test_fewer_steps_are_allowed_down_to_the_checkpoints(tmp_path):
    def fit(steps, **more):
        return tl.fit(Denoiser(), Points(), out=tmp_path, steps=steps, lr=1, schedule="linear", **more)

    assert fit(1000, time_limit=1e-6).step == 1
    assert fit(900, time_limit=1e-6).step == 2
    with pytest.raises(ValueError, match="already beyond"):
        fit(1)
    run = fit(4)
    assert run.status == "finished" and run.history["train/lr"][[3, 4]].tolist() == [0.5, 0.25]


@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_run_still_refuses_an_edit_and_resumes_in_the_present_format(tmp_path, monkeypatch, number):
    out = shutil.copytree(Path(__file__).with_name(f"format-{number}") / "line", tmp_path / "old")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="methods of Line"):
        patch.setattr(Line, "after_step", lambda *_: None, raising=False)
        tl.fit(Line(), POINTS, POINTS, out=out, **SETTINGS)
    with warnings.catch_warnings(action="error"):
        tl.fit(Line(), POINTS, POINTS, out=out, **SETTINGS)
    record = json.loads((out / "run.json").read_text())
    assert (record["format"], record["stores_shuffles"], record["changes"]) == (3, number == 1, [])
    assert read_json(out / "checkpoints/step-8/probe.json")["losses"]


def test_what_a_loss_asks_of_its_run_or_counts_is_not_repeated_by_the_probe(tmp_path):
    calls = 0

    class Asking(Denoiser):
        def loss(self, batch):
            nonlocal calls
            calls += 1
            if tl.progress().step == 2:
                tl.Run(tmp_path).stop()
            return super().loss(batch)

    assert [tl.fit(Asking(), Points(), out=tmp_path, steps=6).step for _ in range(2)] == [2, 6] and calls == 6


def test_a_call_in_a_thread_is_not_refused_for_what_other_threads_draw(tmp_path):
    class Noisy(Denoiser):
        def loss(self, batch):
            if threading.current_thread() is not threading.main_thread():  # so in the caller, and not in a worker
                with ThreadPoolExecutor() as others:
                    others.submit(torch.seed).result()
            return super().loss(batch)

    with ThreadPoolExecutor() as pool:
        launched = pool.submit(tl.fit, Noisy(), Points(), out=tmp_path / "launched", steps=2, wait=False).result()
        pool.submit(tl.fit, Noisy(), Points(), out=tmp_path / "here", steps=2).result()
    assert launched.wait().status == "finished"
    assert tl.fit(Noisy(), Points(), out=tmp_path / "here", steps=3).step == 3


def test_a_call_in_a_thread_is_still_probed(tmp_path):
    (edited := Denoiser()).net.append(nn.Tanh())
    with ThreadPoolExecutor() as pool:
        pool.submit(tl.fit, Denoiser(), Points(), out=tmp_path, steps=2).result()
        with pytest.raises(ValueError, match="loss on fixed examples"):
            pool.submit(tl.fit, edited, Points(), out=tmp_path, steps=3).result()
