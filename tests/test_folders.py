"""No work is lost, wherever a run's folder lies and whatever happens to it."""

import errno
import fcntl
import gc
import os
import shutil
import signal
import time
import tracemalloc

import numpy as np
import pytest
import torch
from toys import Denoiser, Points, Slow, assert_identical, snapshot, under_way

import trainlab as tl
from trainlab.engine.base import locks
from trainlab.engine.base.seeds import derive_seed
from trainlab.engine.data.order import Shuffles, indices_of


def fit(out, recipe=None, **settings):
    return tl.fit(recipe or Denoiser(), Points(), out=out, **{"steps": 4} | settings)


def hook(**events):
    return type(
        "Hook", (tl.Callback,), {name: lambda self, training, act=act: act(training) for name, act in events.items()}
    )()


@pytest.mark.parametrize("save_every, saved", [(None, [3, 6, 8]), (100, [8])])
def test_by_default_a_checkpoint_is_due_every_ten_minutes(tmp_path, monkeypatch, save_every, saved):
    minutes, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 60 * minutes[0])
    slow = hook(after_step=lambda training: minutes.__setitem__(0, 4 * training.step))
    assert fit(tmp_path, steps=8, keep=9, save_every=save_every, callbacks=[slow]).checkpoints == saved


class Mistyped(Denoiser):
    def loss(self, batch):
        return self.nte(batch)


class Killed(Denoiser):
    def loss(self, batch):
        if tl.progress().step == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(batch)


class NeverFinite(Denoiser):
    def loss(self, batch):
        return super().loss(batch * torch.nan)


@pytest.mark.parametrize("kind", [Mistyped, NeverFinite])
def test_an_overwrite_that_makes_no_step_leaves_the_old_run_as_it_was(tmp_path, kind):
    fit(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises((AttributeError, FloatingPointError)):
        fit(tmp_path, kind(), overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_overwrite_that_is_killed_is_undone_by_whoever_comes_next(tmp_path):
    weights = fit(tmp_path).weights()
    with pytest.raises(tl.RunFailed, match="is kept"):
        fit(tmp_path, Killed(), overwrite=True, wait=False).wait()
    assert_identical(tl.Run(tmp_path).weights(), weights)

    fit(tmp_path, Killed(), overwrite=True, wait=False)
    with pytest.raises(tl.RunFailed, match="comes back at the next call"):
        tl.Run(tmp_path).wait()
    assert_identical(fit(tmp_path).weights(), weights)
    assert len(tl.Run(tmp_path).history) == 4 and not list(tmp_path.glob(".replaced*"))


def test_a_fork_and_stages_keep_what_they_overwrite_until_a_step_is_made(tmp_path):
    parent, other = fit(tmp_path / "parent", save_every=2), fit(tmp_path / "other", steps=3)
    with pytest.raises(AttributeError):
        parent.fork(other.path, 2, recipe=Mistyped(), overwrite=True)
    assert (other.status, other.checkpoints, other.parent) == ("finished", [3], None)
    assert parent.fork(other.path, 2, overwrite=True).checkpoints == [2, 4]

    def stages(kind):
        return tl.Stages({name: lambda _: tl.Experiment(kind(), Points(), settings={"steps": 2}) for name in "ab"})

    stages(Denoiser).fit(out=tmp_path / "staged")
    before = snapshot(tmp_path / "staged")
    with pytest.raises(AttributeError):
        stages(Mistyped).fit(out=tmp_path / "staged", overwrite=True)
    assert snapshot(tmp_path / "staged") == before
    stages(Denoiser).fit(out=tmp_path / "staged", overwrite=True, time_limit=1e-6)
    assert tl.Run(tmp_path / "staged").checkpoints == []


def test_extending_keeps_each_finished_model(tmp_path):
    for steps in (3, 6, 12):
        run = fit(tmp_path, steps=steps, keep=0, save_every=1)
    assert run.checkpoints == [3, 6, 12]


class Valley(Denoiser):
    def loss(self, batch):
        step = tl.progress().step
        return tl.Loss(super().loss(batch).value, logs={"depth": abs(step - 7)} | ({"late": -step} if step > 9 else {}))


def test_every_checkpoint_has_the_training_metric_that_ranks_it(tmp_path):
    asking = hook(after_step=lambda training: training.step == 7 and training.save())
    settings = dict(steps=20, log_every=10, save_every=3, monitor="train/depth", keep=2)
    assert fit(tmp_path / "a", Valley(), **settings).checkpoints == [6, 9, 20]
    assert fit(tmp_path / "b", Valley(), callbacks=[asking], **settings).find("best") == 7


@pytest.mark.parametrize("monitor, made", [("trian/loss", None), ("train/los", 1), ("max:train/accuracy", 12)])
@pytest.mark.filterwarnings("ignore:monitor=")
def test_a_mistyped_monitor_is_refused(tmp_path, monitor, made):
    with pytest.raises(ValueError, match="monitor="):
        fit(tmp_path, Valley(), steps=12, monitor=monitor)
    assert tl.Run(tmp_path).step == made if made else not list(tmp_path.iterdir())


def test_a_monitor_that_is_logged_late_is_only_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="has not been logged yet"):
        assert fit(tmp_path, Valley(), steps=12, save_every=4, monitor="train/late").find("best") == 12


@pytest.mark.filterwarnings("ignore:The live view failed")
def test_a_live_run_follows_its_renamed_folder_and_ends_with_a_deleted_one(tmp_path):
    def replace_by_another(training, remove):
        if training.step == 2:
            remove()
            shutil.copytree(tmp_path / "other", tmp_path / "run")

    other = fit(tmp_path / "other", lr=0.5)
    moving = hook(
        after_step=lambda training: replace_by_another(
            training, lambda: os.rename(tmp_path / "run", tmp_path / "moved")
        )
    )
    run = fit(tmp_path / "run", save_every=1, callbacks=[moving])
    assert (run.path.name, run.status, len(run.history)) == ("moved", "finished", 4)
    assert list(snapshot(tmp_path / "run").values()) == list(snapshot(other.path).values())

    deleting = hook(after_step=lambda training: replace_by_another(training, lambda: shutil.rmtree(tmp_path / "run")))
    with pytest.raises(tl.RunFailed, match="was deleted"):
        fit(tmp_path / "run", save_every=1, callbacks=[deleting], overwrite=True)
    assert sorted(snapshot(tmp_path / "run").values()) == sorted(snapshot(other.path).values())


def test_workers_follow_a_renamed_folder_too(tmp_path):
    run = fit(tmp_path / "run", Slow(), steps=10**6, processes=2, wait=False, save_every=10**6)
    under_way(tmp_path / "run")
    os.rename(tmp_path / "run", tmp_path / "moved")
    fit(tmp_path / "run")
    before = snapshot(tmp_path / "run")
    assert tl.Run(tmp_path / "moved").stop().status == "stopped"
    assert run.wait().path.name == "moved" and run.checkpoints and snapshot(tmp_path / "run") == before


def test_a_fork_knows_its_parent_wherever_it_is_and_no_other(tmp_path):
    fit(tmp_path / "old/a", save_every=2).fork(tmp_path / "old/b", 2, steps=5)
    (tmp_path / "old").rename(tmp_path / "new")
    again = dict(steps=6, recipe=Denoiser(), train=Points())
    assert tl.Run(tmp_path / "new/a").fork(tmp_path / "new/b", 2, **again).step == 6
    with pytest.raises(ValueError, match="holds another run"):
        fit(tmp_path / "new/a", save_every=2, overwrite=True).fork(tmp_path / "new/b", 2, **again)


def test_checkpoints_may_be_a_link_to_another_disk(tmp_path):
    (scratch := tmp_path / "scratch").mkdir(), (out := tmp_path / "run").mkdir()
    (scratch / "mine.txt").touch(), (out / "checkpoints").symlink_to(scratch)
    fit(out, steps=2), fit(out, steps=3)
    with pytest.raises(AttributeError):
        fit(out, Mistyped(), overwrite=True)
    assert sorted(os.listdir(scratch)) == ["mine.txt", "step-2", "step-3"]
    fit(out, steps=1, overwrite=True)
    assert sorted(os.listdir(scratch)) == ["mine.txt", "step-1"] and (out / "checkpoints").is_symlink()
    scratch.rename(tmp_path / "unmounted")
    with pytest.raises(ValueError, match="which is not there"):
        fit(out)


def test_a_read_only_run_loads_and_forks_but_does_not_train(tmp_path, monkeypatch):
    weights, before, real_open = fit(tmp_path / "a").weights(), snapshot(tmp_path / "a"), os.open

    def refusing(path, flags, *rest, **more):
        if str(path).startswith(str(tmp_path / "a")) and flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *rest, **more)

    monkeypatch.setattr(os, "open", refusing)  # permissions would not stop root
    run = fit(tmp_path / "a", recipe := Denoiser())
    assert_identical(dict(recipe.state_dict()), weights)
    with pytest.raises(ValueError, match="read-only"):
        fit(tmp_path / "a", steps=5)
    assert run.fork(tmp_path / "b", steps=5).step == 5 and snapshot(tmp_path / "a") == before


def test_without_flock_a_live_run_is_still_live_and_still_has_one_writer(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    run = fit(tmp_path, Slow(), steps=10**6, wait=False)
    assert under_way(tmp_path).status == "running"
    with pytest.raises(ValueError, match="being trained right now"):
        fit(tmp_path, Slow(), steps=10**6)
    assert run.stop().status == "stopped"

    (tmp_path / ".lock").write_text("another-machine 1")
    assert run.status == "running"
    os.utime(tmp_path / ".lock", (0, time.time() - 2 * locks.STALE_AFTER))
    assert fit(tmp_path, Slow(), steps=run.step + 1).status == "finished"


class Huge:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((4,), index / self.length)


@pytest.mark.parametrize(
    "data, peak", [(Huge(10**13), 7e6), (tl.Mix([Huge(10**12), Huge(9)]), 7e6), (Huge(10**6), 40e6)]
)
def test_the_order_takes_no_memory_that_grows_or_stays(tmp_path, data, peak):
    fit(tmp_path / "warm-up", steps=1)
    tracemalloc.start()
    try:
        run = tl.fit(Denoiser(), data, out=tmp_path / "run", steps=2)
        gc.collect()
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert run.step == 2 and kept < 2e6 and most < peak


def test_the_released_order_holds_up_to_a_million_examples_and_for_old_runs_beyond():
    def released(examples):
        return np.random.RandomState(derive_seed(3, "order", 0) % 2**32).permutation(examples)[8:16].tolist()

    assert indices_of(range(10**6), 3, 2, 8) == released(10**6)
    assert indices_of(range(10**6 + 1), 3, 2, 8, Shuffles(always_stored=True)) == released(10**6 + 1)
    assert indices_of(range(10**6 + 1), 3, 2, 8) != released(10**6 + 1)


ESCAPE = "\x1b]0;owned\x07"


def test_control_characters_in_names_never_reach_a_terminal(tmp_path, capfd, call):
    class Naming(Denoiser):
        def loss(self, batch):
            return tl.Loss(super().loss(batch).value, logs={f"{ESCAPE}/loss": 1.0})

    run = fit(tmp_path / f"run{ESCAPE}", Naming())
    shown = "".join(capfd.readouterr()) + (run.path / "logs/rank-0.log").read_text() + call("watch", run.path)
    (tmp_path / "texts").mkdir(), (tmp_path / "texts" / f"{ESCAPE}.txt").write_bytes(b"\xff\xfe\xfd" * 9)
    shown += call("train", "text", "--data", tmp_path / "texts", "--out", tmp_path / "text", status=2)
    assert "\x1b" not in shown and "\x07" not in shown and shown.count("\\x1b]0;owned") >= 4
