"""`restarts=N`, and ranks that are spawned instead of forked."""

import os
import signal

import pytest
import torch.distributed as dist
from toys import Accident, Denoiser, Points, Slow, assert_same_run, processes_of, under_way

import trainlab as tl

SETTINGS = dict(steps=12, micro_batch=8, save_every=4, ema=0.5)


@pytest.mark.parametrize(
    "processes, accidents", [(2, ["kill-2", "kill-7"]), (2, ["hang-6"]), (1, ["kill-6", "freeze-10"])]
)
def test_a_run_restarts_by_itself_and_ends_as_an_unbroken_one(tmp_path, processes, accidents, one_thread):
    settings = SETTINGS | dict(processes=processes, timeout={"hang-6": 3, "freeze-10": 0.5}.get(accidents[-1], 900))
    unbroken = tl.fit(Accident(tmp_path), Points(), Points(9), out=tmp_path / "unbroken", **settings)
    for name in accidents:
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="Restart"):
        run = tl.fit(Accident(tmp_path), Points(), Points(9), out=tmp_path / "run", restarts=2, **settings)
    assert run.status == "finished" and len(run.warnings) == len(accidents)
    assert f"Rank {processes - 1} {'hung' if 'hang-6' in accidents else 'was killed'}" in run.warnings[0]
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    "accidents, said, restarts", [(["raise-6"], "own mistake", 0), (["kill-2", "kill-6"], "killed by SIGKILL", 1)]
)
@pytest.mark.filterwarnings("ignore:Restart")
def test_an_exception_is_not_retried_and_restarts_run_out(tmp_path, accidents, said, restarts):
    for name in accidents:
        (tmp_path / name).touch()
    with pytest.raises(tl.RunFailed, match=said):
        tl.fit(Accident(tmp_path), Points(), out=tmp_path / "run", restarts=1, processes=2, **SETTINGS)
    assert len(tl.Run(tmp_path / "run").warnings) == restarts


@pytest.fixture
def spawning(tmp_path, monkeypatch):
    """Accelerate takes the machine for one with ROCm."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'supervise' in ' '.join(sys.orig_argv):\n"
        "    import signal; signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})\n"
        "    import accelerate.launchers; accelerate.launchers.is_rocm_available = lambda: True\n"
    )
    monkeypatch.syspath_prepend(folder)


@pytest.mark.cold
def test_spawned_ranks_train_stop_and_answer(tmp_path, spawning):
    run = tl.fit(Slow(), Points(), out=tmp_path / "run", steps=10**6, processes=2, wait=False)
    (supervisor,) = processes_of(under_way(run.path).path)  # a forked rank would have its command line
    os.kill(supervisor.pid, signal.SIGTERM)
    assert run.wait().status == "stopped" and run.checkpoints[-1] == run.step
    assert tl.launch(lambda: dist.get_world_size(), out=tmp_path / "own", processes=2).result == 2


def test_what_cannot_be_restarted_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="restarts=-1"):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=1, restarts=-1)
    monkeypatch.setenv("LOCAL_RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="--max-restarts"):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=1, restarts=1)
