"""`cluster=tl.Slurm(...)`. The tests marked `slurm` use a real Slurm, and the others stand-ins for its commands."""

import os
import re
import shutil
import signal

import nbformat
import papermill
import pytest
from slurm import ask, install_stand_ins, real_slurm
from toys import Accident, Denoiser, Points, Slow, assert_same_run, eventually, snapshot, under_way

import trainlab as tl
from trainlab.lab.console import headline

SETTINGS = dict(steps=40, micro_batch=8, save_every=5, ema=0.5)
TWO_NODES = dict(nodes=2, time="10m")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch, one_thread):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    install_stand_ins(tmp_path / "bin", monkeypatch)
    return tmp_path / "bin"


def test_a_job_waits_is_queued_again_at_its_time_limit_and_ends_as_an_unbroken_run(stand_ins, tmp_path):
    (stand_ins / "held").touch()
    recipe, out = Accident(tmp_path, pause=0.02), tmp_path / "a run"
    run = tl.fit(recipe, Points(), out=out, cluster=tl.Slurm(time="2h", mem="4G"), wait=False, **SETTINGS)
    assert run.status == "queued" and headline(run) == "queued as Slurm job 7 (Priority), step 0 of 40"
    assert {"--time=120", "--mem=4G", "--signal=B:USR2@300"} <= set((stand_ins / "script").read_text().split())
    with pytest.raises(ValueError, match="being trained"):
        tl.fit(Denoiser(), Points(), out=out, overwrite=True, steps=1)
    assert tl.Run(shutil.copytree(out, tmp_path / "copy", symlinks=True)).status == "failed"  # it has no job

    (stand_ins / "held").unlink()
    under_way(out)
    os.kill(int((stand_ins / "batch").read_text()), signal.SIGUSR2)
    assert run.wait().status == "finished" and "queued again" in (out / "logs/rank-0.log").read_text()
    assert_same_run(run, tl.fit(Accident(tmp_path), Points(), out=tmp_path / "unbroken", **SETTINGS))
    assert recipe.net[0].weight.equal(run.weights()["net.0.weight"]) and not run.directory.slurm_job_pickle.exists()


def test_a_refusal_or_a_stop_in_the_queue_leaves_the_earlier_run_as_it_was(stand_ins, tmp_path):
    run = tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=2)
    before = snapshot(run.path)
    with pytest.raises(ValueError, match="invalid partition specified"):
        tl.fit(Denoiser(), Points(), out=run.path, steps=4, cluster=tl.Slurm(partition="nowhere"))
    assert snapshot(run.path) == before

    (stand_ins / "held").touch()
    tl.fit(Denoiser(), Points(), out=run.path, steps=4, cluster=tl.Slurm(), overwrite=True, wait=False).stop()
    assert (run.status, run.step, ask("squeue")[:9]) == ("finished", 2, "CANCELLED")


@pytest.mark.parametrize(
    "given, said",
    [
        (dict(cluster="slurm"), "Give tl.Slurm"),
        (dict(cluster=tl.Slurm(nodes=2), processes=3), "Leave out processes"),
        (dict(cluster=tl.Slurm(), device="cpu"), "Leave out device"),
        (dict(cluster=tl.Slurm(nodes=2, gpus_per_node=8), batch_size=8), "cannot be shared"),
    ],
)
def test_what_no_job_could_do_is_refused_before_it_is_submitted(stand_ins, tmp_path, given, said):
    with pytest.raises(ValueError, match=said):
        tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=1, **given)
    assert not (tmp_path / "run").exists() and not (stand_ins / "script").exists()


NOTEBOOK = """
import os, pathlib, signal, time, torch, trainlab as tl

class Noisy(tl.Recipe):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 4))

    def loss(self, batch):
        if node := os.environ.get("SLURMD_NODENAME"):
            pathlib.Path(f"{node}.pid").write_text(str(os.getpid()))
            time.sleep(0.05)
        return (self.net(batch + torch.randn_like(batch)) - batch).square().mean()

data = torch.arange(200.0).view(50, 4).sin()
settings = dict(steps=120, save_every=10, ema=0.9)
---
run = tl.fit(Noisy(), data, data, out="run", cluster=tl.Slurm(nodes=2, time="10m"), restarts=1, wait=False, **settings)
while run.step < 25:
    time.sleep(0.1)
os.kill(int(pathlib.Path("n2.pid").read_text()), signal.SIGKILL)
run.wait()
---
tl.fit(Noisy(), data, data, out="unbroken", processes=2, **settings)
"""


@pytest.mark.slurm
@pytest.mark.cold
class TestOnARealSlurm:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def cluster(cls):
        with real_slurm():
            yield

    @staticmethod
    def start_early(run):
        """Slurm has a requeued job wait for two minutes."""
        job = eventually(lambda: (job := run.directory.slurm_job(fresh=True)) and job.is_waiting and job, 180)
        ask("scontrol", "update", f"JobId={job.number}", "StartTime=now")

    def test_a_notebook_loses_a_rank_and_ends_in_the_weights_of_an_unbroken_run(self, tmp_path):
        cells = [nbformat.v4.new_code_cell(source) for source in NOTEBOOK.split("---")]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), file := tmp_path / "cluster.ipynb")
        papermill.execute_notebook(file, file, kernel_name="python3", language="python", cwd=tmp_path)
        run = tl.Run(tmp_path / "run")
        assert run.status == "finished" and (tmp_path / "n1.pid").exists()
        assert len(run.warnings) == 1 and re.match(
            r"Restart 1 of 1, from step \d\d: Rank 1 was killed", run.warnings[0]
        )
        assert_same_run(run, tl.Run(tmp_path / "unbroken"))

    def test_stop_works_in_the_queue_and_while_training(self, tmp_path):
        def submit(name):
            return tl.fit(Slow(), Points(), out=tmp_path / name, steps=10**6, cluster=tl.Slurm(**TWO_NODES), wait=False)

        first, second = submit("first"), submit("second")
        under_way(first.path)
        assert (first.status, second.status) == ("running", "queued")
        assert (second.stop().status, second.step) == ("stopped", 0)
        assert first.stop().status == "stopped" and first.checkpoints[-1] == first.step
        eventually(lambda: not ask("squeue", "--noheader"), 20)

    def test_a_job_saves_and_requeues_at_its_time_limit(self, tmp_path):
        settings = dict(steps=300, micro_batch=16, save_every=1000)
        cluster = tl.Slurm(nodes=2, time="1m", save_before="10s")
        run = tl.fit(Accident(tmp_path, 0.2), Points(), out=tmp_path / "run", cluster=cluster, wait=False, **settings)
        under_way(run.path)
        self.start_early(run)
        assert 0 < run.checkpoints[-1] == run.step < 300
        ask("scontrol", "update", f"JobId={run.directory.slurm_job().number}", "TimeLimit=10")
        assert run.wait(400).status == "finished" and not run.warnings
        assert_same_run(run, tl.fit(Accident(tmp_path), Points(), out=tmp_path / "unbroken", processes=2, **settings))

    def test_preemption_saves_and_the_job_goes_on_and_scancel_saves_and_ends_it(self, tmp_path):
        settings = dict(steps=10**6, save_every=10**5, cluster=tl.Slurm(**TWO_NODES), wait=False)
        run = tl.fit(Slow(), Points(), out=tmp_path / "run", **settings)
        number = under_way(run.path).directory.slurm_job().number
        ask("scontrol", "requeue", number)  # as a preemption does
        self.start_early(run)
        assert (saved := run.checkpoints[-1]) == run.step
        eventually(lambda: run.step > saved + 3, 200)
        ask("scancel", number)
        assert run.wait(60).status == "stopped" and run.checkpoints[-1] == run.step

    def test_an_exception_is_not_retried_and_slurm_is_quoted(self, tmp_path):
        (tmp_path / "raise-3").touch()
        given = dict(out=tmp_path / "run", steps=9, restarts=3)
        with pytest.raises(tl.RunFailed, match="(?s)Rank 1 raised.*own mistake"):
            tl.fit(Accident(tmp_path), Points(), cluster=tl.Slurm(**TWO_NODES), **given)
        assert not tl.Run(tmp_path / "run").warnings
        with pytest.raises(ValueError, match="Invalid partition name specified"):
            tl.fit(Denoiser(), Points(), cluster=tl.Slurm(partition="nowhere"), **given)

    def test_a_job_that_is_cancelled_from_outside_says_so(self, tmp_path):
        run = tl.fit(Denoiser(), Points(), out=tmp_path, steps=9, cluster=tl.Slurm(hold=True), wait=False)
        ask("scancel", run.directory.slurm_job().number)
        with pytest.raises(tl.RunFailed, match="Slurm job was cancelled"):
            run.wait(60)
