"""Steering, forking, replaying and averaging afterwards."""

import gc
import json
import math
import re
import shutil

import pandas as pd
import pytest
import torch
from toys import (
    Denoiser,
    Points,
    Slow,
    assert_close_weights,
    assert_identical,
    assert_same_run,
    checkpoint,
    eventually,
    snapshot,
)

import trainlab as tl
from trainlab.engine.store import history
from trainlab.engine.store.posthoc import exponent, power_decay
from trainlab.lab.charts import charts_of
from trainlab.lab.view import RunView
from trainlab.recipes.text.commands import experiment

SETTINGS = dict(steps=12, batch_size=8, micro_batch=4, log_every=1, save_every=4, keep=9, ema=0.9, schedule="cosine")


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return tl.fit(Denoiser(), Points(), Points(9), out=tmp_path_factory.mktemp("parent"), ema_snapshots=4, **SETTINGS)


def test_steering_two_processes_equals_a_schedule_and_holds_on_a_resume(call, tmp_path):
    settings = dict(batch_size=8, micro_batch=4, log_every=1, keep=0, save_every=5, sample_every=10**6)
    run = tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=10**6, processes=2, wait=False, **settings)
    try:
        run = tl.Run(run.path).save()
        saved = run.step, run.checkpoints
        assert run.set(lr=0.02).preview().preview_steps
        eventually(lambda: run.step > saved[0] + 12)
    finally:
        run.stop()
    (change,), (pinned, *_, last) = run.changes, run.checkpoints
    assert pinned in saved[1] and pinned <= change["step"] < last == call("watch", run.path, "--json")["step"]

    def schedule(step):
        return 1 if step <= change["step"] else 20

    planned = tl.fit(Denoiser(), Points(), out=tmp_path / "planned", steps=last + 3, schedule=schedule, **settings)
    (run.path / "checkpoints" / f"step-{last}").rename(tmp_path / "lost")  # so that the resume meets the change again
    run = tl.fit(Denoiser(), Points(), out=run.path, steps=last + 3, allow_changes=True, **settings)
    assert_close_weights(run, planned)
    pd.testing.assert_series_equal(run.history["train/lr"], planned.history["train/lr"])
    with pytest.raises(ValueError, match="not training"):
        run.set(lr=1)

    run = tl.fit(Denoiser(), Points(), out=run.path, steps=last + 4, lr=0.5, allow_changes=True, **settings)
    assert run.latest["train/lr"] == 0.5


def test_a_fork_without_changes_is_its_parent_again(parent, tmp_path):
    before = snapshot(parent.path)
    child = parent.fork(tmp_path / "child", step=4)
    assert_same_run(child, parent)
    assert child.parent == {"path": str(parent.path), "step": 4} and snapshot(parent.path) == before
    assert_identical(child.weights(ema_length=0.2), parent.weights(ema_length=0.2))


def test_a_fork_with_changes_in_another_kernel(parent, tmp_path):
    elsewhere = tl.Run(parent.path)
    with pytest.raises(ValueError, match=r"recipe=Denoiser\(...\)"):
        elsewhere.fork(tmp_path / "a", 8)
    given = dict(recipe=Denoiser(), train=Points(), valid=Points(9), lr=0.1, batch_size=2, steps=16)
    child = elsewhere.fork(tmp_path / "a", 8, **given)
    assert {change["what"] for change in child.changes} == {"lr", "batch_size", "micro_batch", "steps"}
    assert checkpoint(child)["optimizers"]["main"]["state"]["net.0.bias"]["step"] == 16
    assert tl.compare([parent, child]).settings.loc["lr"].tolist() == [1e-3, 0.1]

    assert elsewhere.fork(tmp_path / "a", 8, **given).step == 16
    for out, step, changes, named in [
        ("a", 8, given | {"lr": 0.2}, "differs"),
        ("a", 4, given, "another run"),
        ("b", 8, given | {"lr": -1}, "lr=-1"),
        ("b", 8, {"lrr": 1}, "Did you mean lr"),
    ]:
        with pytest.raises(ValueError, match=named):
            elsewhere.fork(tmp_path / out, step, **changes)
    assert not (tmp_path / "b").exists() and tl.runs(tmp_path)["parent"].tolist() == [str(parent.path)]


def test_a_fork_outlives_changes_to_its_parent_and_a_bad_call_deletes_nothing(tmp_path):
    tl.fit(Denoiser(), Points(), out=tmp_path / "parent", steps=4, save_every=2, lr=0.1)
    run = tl.fit(Denoiser(), Points(), out=tmp_path / "parent", steps=6, save_every=2, lr=0.5, allow_changes=True)
    child = run.fork(tmp_path / "child", 2)
    assert set(child.history["train/lr"]) == {0.1} and not child.changes

    before = snapshot(child.path)
    for changes, named in [(dict(step=2, lr=-1), "lr=-1"), (dict(lr=0.3), "nothing to train")]:
        with pytest.raises(ValueError, match=named):
            run.fork(child.path, overwrite=True, **changes)
    assert snapshot(child.path) == before
    shutil.rmtree(run.path / "checkpoints" / "step-2")
    assert run.fork(child.path, 2, steps=7).step == 7 and run.fork(child.path, steps=8).step == 8


def test_a_built_in_recipe_is_forked_and_replayed_from_its_folder_alone(tmp_path):
    sizes = dict(width=16, blocks=1, heads=2, condition=8, sample_steps=2, valid_rows=4)
    experiment(**sizes).fit(out=tmp_path / "run", steps=4, batch_size=4, save_every=2)
    run = tl.Run(tmp_path / "run")
    assert run.replay(4).loss == run.history.loc[4, "train/loss"]
    assert run.fork(tmp_path / "fork", 2, dropout=0.5).load().config.dropout == 0.5


@pytest.mark.parametrize("step", [1, 4, 5, 11])
def test_a_replay_gives_the_logged_step(parent, step):
    before, replay = torch.get_rng_state(), parent.replay(step)
    logged = parent.history.loc[step]
    assert (replay.loss, replay.metrics["train/grad_norm"]) == (logged["train/loss"], logged["train/grad_norm"])
    assert torch.allclose(torch.cat(replay.batches), Points().points[replay.examples], atol=0.05)
    assert replay.first_nonfinite is None and torch.equal(torch.get_rng_state(), before)
    if step == 5:
        assert_identical(replay.recipe.state_dict(), parent.weights(4))


def test_a_replay_knows_the_schedule_before_an_extension_and_notices_other_code(tmp_path, capsys):
    tl.fit(Denoiser(), Points(), out=tmp_path, **SETTINGS | {"lr": 0.1})
    run = tl.fit(Denoiser(), Points(), out=tmp_path, **SETTINGS | {"lr": 0.1, "steps": 30})
    assert run.replay(12).loss == run.history.loc[12, "train/loss"] and "differs" not in capsys.readouterr().out
    run.replay(3, train=Points(49))
    assert "length of train" in capsys.readouterr().out


def test_a_replay_finds_the_example_and_the_module(tmp_path):
    points = Points().points.clone()
    points[17] = math.inf
    run = tl.fit(Denoiser(), points, out=tmp_path, **SETTINGS)
    step = run.history["train/skipped"].first_valid_index()
    replay = run.replay(step)
    assert 17 in replay.examples and replay.first_nonfinite == "the input of net.0 (Linear)" and "net.0" in repr(replay)
    with pytest.raises(FloatingPointError) as caught:
        run.replay(step, debug=True)
    assert "loss" in [entry.name for entry in caught.traceback]


class Tracked(Denoiser):
    """Also keeps a power-function average of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("direct", torch.zeros(16, 4))
        self.gamma = exponent(0.17)

    def after_step(self, notes):
        self.direct.lerp_(self.net[0].weight, 1 - power_decay(self.gamma, tl.progress().step))


def test_an_average_built_afterwards_equals_one_tracked_directly(tmp_path):
    run = tl.fit(
        Tracked(), Points(), Points(9), out=tmp_path, steps=300, lr=0.02, ema_snapshots=16, save_every=250, keep=99
    )
    raw, rebuilt = run.weights(), run.load(ema_length=0.17, into=Tracked())
    assert (rebuilt.net[0].weight - raw["direct"]).norm() < 0.01 * (raw["net.0.weight"] - raw["direct"]).norm()

    between = run.weights(250, ema_length=0.17)
    assert (between["net.0.weight"] - between["direct"]).norm() < 0.01 * (raw["direct"] - between["direct"]).norm()

    assert run.sweep_ema(lengths=[0.05, 0.17])[0] == run.latest["valid/loss"]
    distances = run.sweep_ema(lambda model: (model.net[0].weight - model.direct).norm().item(), [0.1, 0.17, 0.25])
    assert distances.idxmin() == 0.17


def test_the_view_reads_only_what_is_new(parent, tmp_path, monkeypatch):
    view = RunView(tl.Run(shutil.copytree(parent.path, tmp_path / "run")))
    known, parsed, decode = {name: part["version"] for name, part in view.parts({}).items()}, [], history._decode
    with view.run.directory.metrics_file.open("a") as file:
        file.write('{"step": 13, "train/loss": 9}\n')
    monkeypatch.setattr(history, "_decode", lambda text: parsed.append(text) or decode(text))
    assert list(view.parts(known)) == ["status", "charts"] and {json.loads(line)["step"] for line in parsed} == {13}


class StopsAt(tl.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, training):
        if training.step == self.step:
            training.stop("enough")


class Fragile(Denoiser):
    def __init__(self, until):
        super().__init__()
        self.until = until

    def loss(self, batch):
        return super().loss(batch * (1 if tl.progress().step < self.until else math.nan))


@pytest.mark.filterwarnings("ignore:Step")
@pytest.mark.parametrize("processes", [1, 2])
def test_the_advice_after_a_nan_works_as_it_is_written(tmp_path, processes):
    def advice(**settings):
        with pytest.raises((FloatingPointError, tl.RunFailed)) as failure:
            tl.fit(Fragile(settings.pop("until")), Points(), steps=40, processes=processes, **settings)
        return str(failure.value)

    run = tl.fit(Denoiser(), Points(), out=tmp_path / "earlier", steps=30)
    imports, call = advice(until=20, out=(out := tmp_path / "it's")).strip().splitlines()[-1].split(";")
    gc.collect()
    exec(imports.strip(), names := {"run": run})
    replay = eval(call, names)
    assert replay.first_nonfinite and f"Step 20 of {out}:" in repr(replay)
    assert ".replay(" not in advice(until=1, out=run.path, overwrite=True)  # it would replay the run that came back


class Broken(Denoiser):
    def loss(self, batch):
        return self.net(batch[:, :3]) if tl.progress().step == 3 else super().loss(batch)


def test_a_failed_view_begins_with_the_users_own_line(tmp_path):
    with pytest.raises(RuntimeError):
        tl.fit(Broken(), Points(), out=tmp_path, steps=5, save_every=2)
    page = RunView(tl.Run(tmp_path)).status()["trouble"]
    in_order = [
        "of test_lab.py",
        "self.net(batch[:, :3])",
        "mat1 and mat2",
        "resumes from step 2",
        "<details",
        "torch/nn",
    ]
    assert sorted(in_order, key=page.index) == in_order


def test_the_same_rate_is_no_change_and_a_save_names_its_step(tmp_path, capsys):
    run = tl.fit(Slow(), Points(), out=tmp_path, steps=10**6, lr=0.01, wait=False)
    try:
        run.set(lr=0.01).save()
    finally:
        run.stop()
    assert not run.changes and f"Saved step {run._pinned()[0]} of" in capsys.readouterr().out


def test_headline_metrics_may_be_named_afterwards(tmp_path):
    setup = experiment(width=16, blocks=1, heads=2, condition=8, sample_steps=2, valid_rows=4)
    assert charts_of(setup.fit(out=tmp_path / "text", steps=1, batch_size=2)).panels[1].title == "bits_per_token"
    setup.recipe.headline_metrics = ("grad_norm",)
    run = setup.fit(out=tmp_path / "text", steps=2, batch_size=2)
    assert charts_of(run).panels[1].title == "grad_norm" and tl.Run(run.path).load() is not None


def test_a_comparison_has_no_internal_rows_and_averages_only_what_is_alike(tmp_path):
    class Scaled(Denoiser):
        def loss(self, batch, scale=1):
            return super().loss(scale * batch)

    def fit(name, recipe, **settings):
        return tl.fit(recipe, Points(), Points(9), out=tmp_path / name, steps=3, valid_every=1, **settings)

    runs = [fit("a", Scaled()), fit("b", Scaled(), seed=1), fit("plain", Denoiser())]
    Scaled.loss.__defaults__ = (2,)
    comparison = tl.compare([*runs, fit("doubled", Scaled(), seed=2)], over="seed")
    assert list(comparison.settings.index) == ["recipe", "seed", "code of Scaled.loss"]
    assert list(comparison.groups.values()) == [["a", "b"], ["plain"], ["doubled"]]
    losses = runs[1].history["valid/loss"]
    assert comparison.summary.loc["b", ["status", "best", "best_step"]].tolist() == [
        "finished",
        losses.min(),
        losses.idxmin(),
    ]
    with pytest.raises(ValueError, match="Did you mean seed"):
        tl.compare(runs, over="sead")
    with pytest.warns(UserWarning, match="also differ in: recipe"):
        tl.compare(runs[1:], over="seed")


def test_a_mean_over_seeds_keeps_a_grids_choices_apart_and_says_where_it_ends(tmp_path):
    def make(scale):
        return tl.Experiment(Denoiser(), scale * Points().points, Points(9), dict(steps=4, valid_every=2))

    runs = tl.grid(make, {"scale": [1, 5], "seed": [0, 1]}, out=tmp_path)
    assert list(tl.compare(runs, over="seed").groups) == ["scale=1", "scale=5"]
    assert list(tl.compare(runs, over="scale").groups) == ["seed=0", "seed=1"]

    by_hand = [make(scale).fit(out=tmp_path / f"by-hand-{scale}") for scale in (1, 5)]
    with pytest.warns(UserWarning, match="have the same seed"):
        tl.compare(by_hand, over="seed")
    by_hand[1] = make(1).fit(out=tmp_path / "short", seed=1, callbacks=[StopsAt(2)])
    with pytest.warns(UserWarning, match="short ends at step 2"):
        shown = repr(tl.compare(by_hand, over="seed"))
    assert re.search(rf"{sum(run.history.loc[2, 'valid/loss'] for run in by_hand) / 2:.5g} ± \S+ at step 2", shown)


def test_report_from_the_command_line(call, parent, tmp_path):
    page = open(call("report", parent.path, "--out", tmp_path / "a.html", "--json")["report"]).read()  # noqa: SIM115
    assert all(
        word in page for word in ("cosine", torch.__version__.partition("+")[0], "valid/ema0.9/loss", "image/png")
    )
