"""Callbacks: what they see, what they can ask for, and that a resume decides as an unbroken run would."""

import json
import os
import time

import nbclient
import nbformat
import optuna
import pytest
import torch
from torch import nn
from toys import Denoiser, Points, assert_close_weights, assert_same_run, fit_until, snapshot

import trainlab as tl

TRAIN, VALID = Points(), Points(12)
SETTINGS = dict(steps=30, batch_size=8, micro_batch=4, lr=0.01, valid_every=2, save_every=4, log_every=3, ema=0.9)
both_counts = pytest.mark.parametrize("processes", [1, 2])


class Scripted(Denoiser):
    """Its score is best at step 4, and again at step 10. $CRASH_AT names a step and the method that fails there."""

    def evaluate(self, batch):
        self.crash("evaluate")
        return {"score": {2: 3.0, 4: 2.0, 10: 1.0}.get(tl.progress().step, 5.0)}

    def previews(self, batch):
        self.crash("previews")
        return super().previews(batch)

    def after_step(self, notes):
        self.crash("after_step")
        super().after_step(notes)

    def crash(self, method):
        if os.environ.get("CRASH_AT") == f"{tl.progress().step} {method}":
            raise RuntimeError("a crash")


def fit(out, *callbacks, recipe=None, **changes):
    given = SETTINGS | dict(monitor="valid/score", callbacks=callbacks) | changes
    return tl.fit(recipe or Scripted(), TRAIN, VALID, out=out, **given)


def on(**events):
    """A callback from functions of `training`."""
    return type("Hook", (tl.Callback,), {name: staticmethod(function) for name, function in events.items()})()


def test_early_stopping_finishes_the_run_and_the_same_call_trains_no_further(tmp_path, capsys):
    run = fit(tmp_path, stopper := tl.EarlyStopping(patience=3))
    assert (run.status, run.step, run.find("best"), run.preview_steps) == ("finished", 16, 10, [10, 16])
    assert run.reason == "early stopping: valid/score had no new best in 3 validations" and stopper.waited == 3
    before = snapshot(tmp_path)
    for changes in ({}, {"allow_changes": True}, {"steps": 40}):
        assert fit(tmp_path, tl.EarlyStopping(patience=3), **changes).step == 16
    assert snapshot(tmp_path) == before and "allow_changes=True; or fork it" in capsys.readouterr().out

    longer = fit(tmp_path, tl.EarlyStopping(patience=5), allow_changes=True)
    assert (longer.status, longer.step, longer.changes[-1]["new"]) == ("finished", 20, "EarlyStopping(patience=5)")
    assert fit(tmp_path / ".other", stopper).step == 16  # an instance that has been used starts afresh


def test_plateau_lowers_the_rate_under_the_schedule(tmp_path):
    run = fit(tmp_path, tl.Plateau(factor=0.5, patience=2, min_lr=0.002), schedule=lambda step: 1 / step, log_every=1)
    wanted = [0.01] * 8 + [0.005] * 6 + [0.0025] * 4 + [0.002] * 12
    assert (run.history["train/lr"] * run.history.index).tolist() == pytest.approx(wanted)
    assert [(change["step"], change["new"]) for change in run.changes] == [(8, "0.005"), (14, "0.0025"), (18, "0.002")]
    assert run.replay(20).loss == run.history["train/loss"][20] and run.reason is None


@pytest.mark.parametrize("callback", [lambda: tl.EarlyStopping(3), lambda: tl.Plateau(0.5, 2)], ids=["stop", "plateau"])
@both_counts
def test_a_run_that_crashed_and_resumed_equals_an_unbroken_one(tmp_path, monkeypatch, callback, processes):
    unbroken = fit(tmp_path / "unbroken", callback(), processes=processes, sample_every=4)
    # Between a checkpoint and its validation, just after a decision, far from a checkpoint, and in the last step.
    crashes = ["8 evaluate", "8 previews", "11 after_step", "15 after_step", "16 evaluate", "16 previews"]
    for crash in crashes if processes == 1 else crashes[1::2]:
        monkeypatch.setenv("CRASH_AT", crash)
        with pytest.raises(RuntimeError, match="a crash"):
            fit(tmp_path / "broken", callback(), processes=processes, sample_every=4)
    monkeypatch.delenv("CRASH_AT")
    resumed = fit(tmp_path / "broken", callback(), processes=processes, sample_every=4)
    assert_same_run(resumed, unbroken)
    for name in ("status", "step", "reason", "changes", "checkpoints", "preview_steps"):
        assert getattr(resumed, name) == getattr(unbroken, name)


class Recorder(tl.Callback):
    """Writes down all that it sees, in its state and in a file for each rank."""

    def __init__(self, folder):
        self.folder, self.seen = folder, []

    def after_step(self, training):
        self.seen.append([training.step, training.metrics.get("train/loss"), training.lr, torch.rand(()).item()])
        if training.rank == 1 and training.step == 5:
            training.set(lr=0.003), training.save(), training.log({"from/one": 1}), training.log({"shared": 1})
        training.log({"shared": 0} if training.rank == 0 else {})
        if training.rank == 1 and training.step == 7:
            training.stop("rank 1 has had enough")

    def on_end(self, training):
        (self.folder / f"{training.rank}.json").write_text(json.dumps([self.seen, training.metrics, training.reason]))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_every_rank_sees_the_same_values_and_any_rank_may_ask(tmp_path):
    run = fit(tmp_path / "run", recorder := Recorder(tmp_path), processes=2, keep=0)
    assert (run.status, run.step, run.reason, run.checkpoints) == ("finished", 7, "rank 1 has had enough", [5, 7])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first[1] == run.latest and first[0] == recorder.seen
    assert run.history["train/lr"].dropna().to_dict() == {3: 0.01, 6: 0.003}
    assert run.history["from/one"].dropna().to_dict() == {5: 1} and run.history["shared"].tolist() == [0] * 7
    assert run.history["valid/loss"].last_valid_index() == 7


def test_a_callback_that_only_watches_changes_no_weight(tmp_path):
    def meddle(training):
        torch.randn(5)
        with torch.enable_grad():
            training.recipe.loss(torch.ones(2, 4)).value.backward()

    watched = fit(tmp_path / "watched", on(before_step=meddle, after_validation=meddle))
    torch.testing.assert_close(watched.weights(ema=0.9), fit(tmp_path / "alone").weights(ema=0.9), rtol=0, atol=0)


def test_a_rate_that_is_set_in_every_step_holds_at_once_and_survives_a_stop(tmp_path, monkeypatch):
    ramp = on(before_step=lambda training: training.set(lr=training.lr * 0.99))
    given = dict(steps=130, batch_size=4, log_every=1, callbacks=[ramp])
    fit_until(115, monkeypatch, Denoiser(), TRAIN, out=tmp_path, **given)
    run = tl.fit(Denoiser(), TRAIN, out=tmp_path, **given)
    assert run.history["train/lr"].tolist() == pytest.approx([1e-3 * 0.99**step for step in range(1, 131)])
    assert len(run.changes) == 100


def test_logged_numbers_can_be_monitored_and_previews_join_the_recipes(tmp_path):
    def log(training):
        training.log({"valid/own": torch.tensor(-abs(training.step - 6.0)), "note": tl.Text(f"at {training.step}")})

    start = on(on_start=lambda training: training.log({"first": tl.Text("hello")}))
    run = fit(tmp_path, start, on(after_validation=log), tl.EarlyStopping(2), monitor="max:valid/own")
    assert (run.step, run.find("best"), run.previews(0)[0].name) == (10, 6, "first")
    assert [preview.name for preview in run.previews(10)] == ["note", "guess"]


@both_counts
def test_an_exception_fails_the_run_with_its_traceback_and_loses_nothing_saved(tmp_path, processes):
    def faulty_line(training):
        return 1 / (training.step - 10)

    with pytest.raises((ZeroDivisionError, tl.RunFailed), match="division by zero"):
        fit(tmp_path, on(after_step=faulty_line), processes=processes)
    run = tl.Run(tmp_path)
    assert run.status == "failed" and "return 1 / (training.step - 10)" in run.error and run.checkpoints[-1] == 8
    assert_close_weights(fit(tmp_path), fit(tmp_path / ".unbroken"))


class FineTuned(tl.Recipe):
    def __init__(self, starts_frozen=True):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Linear(4, 6).requires_grad_(not starts_frozen), nn.Linear(6, 4)

    def loss(self, batch):
        if os.environ.get("CRASH_AT") == str(tl.progress() and tl.progress().step):
            raise RuntimeError("a crash")
        return (self.head(self.backbone(batch).tanh()) - batch).square().mean()


class Thaw(tl.Callback):
    def before_step(self, training):
        if training.step in (1, 4):
            training.recipe.backbone.requires_grad_(training.step == 4)


@pytest.mark.parametrize(
    ("starts_frozen", "how"),
    [(True, {}), (False, {}), (True, {"processes": 2}), (True, {"processes": 2, "shard": True})],
)
def test_a_layer_that_is_unfrozen_trains_as_in_a_plain_loop(tmp_path, monkeypatch, starts_frozen, how):
    plain, data = FineTuned(), TRAIN.points[:8]
    optimizer, average = torch.optim.AdamW(plain.parameters(), 0.05), FineTuned().state_dict()
    for step in range(1, 11):
        plain.backbone.requires_grad_(step >= 4)
        plain.loss(data).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
        average = {name: value.lerp(plain.state_dict()[name], 0.5) for name, value in average.items()}

    recipe = FineTuned(starts_frozen)
    given = dict(out=tmp_path, steps=10, batch_size=8, lr=0.05, clip=0.1, ema=0.5, save_every=3, callbacks=[Thaw()])
    monkeypatch.setenv("CRASH_AT", "8")
    with pytest.raises(RuntimeError, match="a crash"):
        tl.fit(recipe, data, **given, **how)
    monkeypatch.delenv("CRASH_AT")
    run = tl.fit(recipe, data, **given, **how)
    torch.testing.assert_close(run.weights(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(run.weights(ema=0.5), average, rtol=1e-4, atol=1e-5)


def test_unfreezing_what_no_optimiser_holds_is_refused(tmp_path):
    class HeadOnly(FineTuned):
        def optimizers(self, lr):
            return torch.optim.SGD(self.head.parameters(), lr)

    with pytest.raises(ValueError, match="unfroze backbone.bias, which no optimiser holds"):
        tl.fit(HeadOnly(), TRAIN, out=tmp_path, steps=5, callbacks=[Thaw()])


def test_a_monitor_that_the_run_maximises_is_maximised_by_a_callback_too(tmp_path):
    run = fit(tmp_path, tl.EarlyStopping(2, monitor="valid/score"), monitor="max:valid/score")
    assert run.step == 10  # two validations after the first 5.0; the least score would have ended it at step 8


class Count(tl.Callback):
    def __init__(self, until):
        self.until, self.count = until, 0

    def after_step(self, training):
        self.count += 1
        if self.count >= self.until:
            training.stop()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_run_goes_on_once_the_callback_that_ended_it_is_edited(tmp_path):
    assert fit(tmp_path, used := Count(5)).step == 5
    assert [fit(tmp_path, same, allow_changes=True).step for same in (used, Count(5))] == [5, 5]
    assert fit(tmp_path, Count(9)).step == 5
    run = fit(tmp_path, Count(9), allow_changes=True)
    assert (run.step, run.changes[-1]["new"]) == (9, "Count (edited)")


def test_what_earlier_callbacks_left_behind_is_named(tmp_path, capsys):
    freeze = on(on_start=lambda training: training.recipe.net[0].requires_grad_(False))
    fit(tmp_path / "a", freeze, Count(50), used := Count(60), steps=4)
    with pytest.warns(UserWarning):
        frozen, states = fit(tmp_path / "a", Count(60), steps=6).warnings
    assert "net.0.bias, net.0.weight frozen" in frozen and "state of 2 Count callback(s)" in states
    fit(tmp_path / "b", used, steps=2)
    assert "Count starts with the state that an earlier run left" in capsys.readouterr().out


def test_an_attribute_that_a_callback_sets_never_reads_as_an_edit(tmp_path):
    def fresh():
        (recipe := Scripted()).beta = 0.0
        return recipe

    anneal, recipe = on(before_step=lambda training: setattr(training.recipe, "beta", 1.0)), fresh()
    for steps, same_or_new in ((4, recipe), (6, recipe), (8, fresh())):
        assert fit(tmp_path, anneal, recipe=same_or_new, steps=steps).step == steps


def test_habits_from_lightning_are_not_ignored(tmp_path):
    with pytest.raises(AttributeError, match=r"training.stop\(reason\)"):
        fit(tmp_path / "a", on(after_step=lambda training: setattr(training, "should_stop", True)))
    ported = type("Ported", (Denoiser,), {"configure_optimizers": lambda self: None})
    with pytest.warns(UserWarning) as heard:
        tl.fit(ported(), TRAIN, out=tmp_path / "b", steps=1, callbacks=[on(after_validation=print)])
    assert [str(warning.message).split()[0] for warning in heard] == [
        "Ported.configure_optimizers",
        "Hook.after_validation",
    ]


def test_a_fork_takes_the_callbacks_and_their_state(tmp_path):
    run = fit(tmp_path / "parent", tl.Plateau(0.5, 2), tl.EarlyStopping(3), keep=9)
    assert_same_run(run.fork(tmp_path / "same", step=8), run)
    with pytest.raises(ValueError, match="had callbacks: Plateau"):
        tl.Run(run.path).fork(tmp_path / "unknown", recipe=Scripted(), train=TRAIN, valid=VALID)
    onward = run.fork(tmp_path / "onward", callbacks=[], lr=0.1)
    assert (onward.step, onward.reason, onward.latest["train/lr"]) == (30, None, 0.1)


@both_counts
def test_a_time_limit_stops_the_call_and_the_same_call_goes_on(tmp_path, processes):
    given = dict(steps=3, processes=processes, valid_every=1)
    runs = (fit(tmp_path / "limited", time_limit=1e-6, **given) for _ in range(3))
    limit = "the time limit was reached"
    endings = [(run.status, run.step, run.reason) for run in runs]
    assert endings == [("stopped", 1, limit), ("stopped", 2, limit), ("finished", 3, None)]
    assert_same_run(tl.Run(tmp_path / "limited"), fit(tmp_path / "unbroken", time_limit="2h", **given))


def test_checkpoints_by_the_clock(tmp_path):
    pause = on(after_step=lambda training: time.sleep(2.1 * (training.step == 3)))
    assert 3 in tl.fit(Denoiser(), TRAIN, out=tmp_path / "a", steps=6, save_every="2s", callbacks=[pause]).checkpoints
    assert tl.fit(Denoiser(), TRAIN, out=tmp_path / "b", steps=40, save_every="2h", keep=9).checkpoints == [40]


def test_stages_share_a_time_limit(tmp_path):
    def stage(before):
        return tl.Experiment(Denoiser(), TRAIN, settings={"steps": 2, "callbacks": [pause]})

    pause = on(on_end=lambda training: time.sleep(2))
    run = tl.Stages({"first": stage, "second": stage}).fit(out=tmp_path, time_limit=2)
    assert (run.status, run.step) == ("stopped", 1)


class Unsavable(Recorder):
    def state_dict(self):
        return {"seen": {1, 2}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"callbacks": [tl.EarlyStopping]}, r"Pass an instance: EarlyStopping\(\)"),
        ({"callbacks": [print]}, "subclasses of tl.Callback"),
        ({"callbacks": [Unsavable(None)]}, "Unsavable/seen is a set, which cannot be saved"),
        ({"callbacks": [tl.Plateau(monitor="valid/scor")]}, "Did you mean valid/score"),
        ({"time_limit": "2 weeks"}, "time_limit='2 weeks' is not usable"),
        ({"time_limit": 0}, "time_limit=0 is not usable"),
        ({"save_every": "often"}, "save_every='often' is not usable"),
    ],
)
def test_mistakes_are_named(tmp_path, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(tmp_path, **changes)


class Prune(tl.Callback):
    def __init__(self, trial):
        self.trial = trial

    def after_validation(self, training):
        self.trial.report(training.metrics["valid/loss"], training.step)
        if self.trial.should_prune():
            training.stop("pruned")


def test_a_short_callback_prunes_an_optuna_trial(tmp_path):
    def objective(trial):
        run = fit(tmp_path / str(trial.number), Prune(trial), lr=trial.suggest_float("lr", 1e-6, 1))
        if run.reason == "pruned":
            raise optuna.TrialPruned
        return run.latest["valid/loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=10))
    study.enqueue_trial({"lr": 0.02}), study.enqueue_trial({"lr": 1e-6})
    study.optimize(objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    pruned = tl.Run(tmp_path / "1")
    assert (pruned.status, pruned.step, pruned.error) == ("finished", 10, None)


CELLS = [
    "import torch, trainlab as tl\nLIMIT = 3",
    "class Mean(tl.Recipe):\n"
    "    def __init__(self):\n        super().__init__()\n        self.mean = torch.nn.Parameter(torch.zeros(()))\n"
    "    def loss(self, batch):\n        return (batch - self.mean).square().mean()",
    "class Enough(tl.Callback):\n"
    "    def after_step(self, training):\n        if training.step == LIMIT:\n"
    "            training.stop('<b>enough</b>')",
    "run = tl.fit(Mean(), torch.ones(8), out='run', steps=9, processes=2, callbacks=[Enough()])",
]


def test_a_callback_from_a_cell_reaches_the_workers_and_its_reason_stays_text(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    shown = json.dumps(nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3").cells[-1].outputs)
    assert (tl.Run(tmp_path / "run").step, "&lt;b&gt;enough" in shown, "<b>enough" in shown) == (3, True, False)


def experiment():
    return tl.Experiment(Scripted(), TRAIN, VALID, SETTINGS | {"monitor": "valid/score"})


def test_the_command_line_takes_a_patience_and_a_time_limit(tmp_path, call):
    words = ["train", "test_callbacks:experiment", "--out", tmp_path, "--patience", 3, "--json"]
    assert call(*words, "--time-limit", "0.000001")["status"] == "stopped"
    result = call(*words, "--time-limit", "30m", "--save-every", "10m")
    assert (result["status"], result["step"]) == ("finished", 16) and result["reason"].startswith("early stopping")


METHODS = "optimizers collate previews evaluate collect summarize frozen_modules networks save_assets after_step loss"


@pytest.mark.parametrize("how", [{"compile": False}, {"workers": 1}, {"processes": 2}, {"wait": False}])
def test_progress_is_known_in_every_method(tmp_path, how):
    def noting(name):
        def method(self, *arguments):
            (tmp_path / f"{name} {tl.progress() and tl.progress().steps}").touch()
            return 1 if name == "collect" else getattr(Denoiser, name)(self, *arguments)

        return method

    recipe = type("Curious", (Denoiser,), {name: noting(name) for name in METHODS.split()})()
    tl.fit(recipe, TRAIN, VALID, out=tmp_path / ".run", steps=2, **how).wait()
    assert {file.name for file in tmp_path.glob("[a-z]*")} == {f"{n} 2" for n in METHODS.split() if n != "networks"}
