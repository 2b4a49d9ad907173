"""`tl.launch`, `call_on_ranks` and what workers print. Starting workers is slow, so each test checks many things."""

import multiprocessing
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed import init_process_group
from toys import Denoiser, Points, eventually, processes_of, snapshot

import trainlab as tl
from trainlab.engine.launch import own_loop
from trainlab.engine.launch.calls import call_on_ranks
from trainlab.lab.controls import Controls
from trainlab.lab.view import script


@pytest.fixture
def used_accelerator():
    yield Accelerator()
    AcceleratorState._reset_state(reset_partial_state=True)


def test_an_accelerate_loop_is_distributed_and_is_a_run_like_any_other(tmp_path, capfd, call, used_accelerator):
    out, data = tmp_path / "run", torch.randn(32, 4)

    def start():
        torch.manual_seed(0)
        return (model := torch.nn.Linear(4, 4)), torch.optim.SGD(model.parameters(), 0.1)

    def train(data, epochs):
        early = PartialState().num_processes, tl.stopping()  # as accelerate's logger and transformers do
        accelerator, step = Accelerator(gradient_accumulation_steps=2), 0
        model, optimizer, loader = accelerator.prepare(*start(), torch.utils.data.DataLoader(data, 4))
        for _ in range(epochs):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss := (model(batch) - batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                tl.log({"loss": loss, "Rank/mine": np.int64(accelerator.process_index)}, step=(step := step + 1))
        if accelerator.is_main_process:
            tl.log({"mel": tl.Mel(data)}, step=step)
            tl.log({"sound": tl.Audio(data.flatten(), 8000)})
            for name in ("checkpoints/step-3/mine.txt", "logs/mine.txt", "mine.txt"):
                (out / name).parent.mkdir(parents=True, exist_ok=True)
                (out / name).write_text("mine")
        else:
            tl.log({"elsewhere": 1})
        print("on both"), print(f"\x1b[31mon {accelerator.process_index}\x07", file=sys.stderr)
        accelerator.end_training()
        return {"state": accelerator.get_state_dict(model), "seen": (*early, accelerator.num_processes, len(loader))}

    with pytest.warns(UserWarning, match="Only other ranks logged elsewhere"):
        run = tl.launch(train, data, 2, out=out, processes=2, trackers=["tensorboard"], steps=8)
    printed, errors = capfd.readouterr()
    assert printed.splitlines()[1:] == ["on both"] and "on 0\\x07\n" in errors and "[rank 1] on 1\\x07\n" in errors
    assert "\x1b" not in errors and "finished at step 8 of 8  loss " in errors and not processes_of(out)

    model, optimizer = start()
    for batch in [*data.split(16)] * 2:
        optimizer.zero_grad()
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
    for result in (run.result, tl.Run(out).result):
        assert result["seen"] == (2, False, 2, 4)
        torch.testing.assert_close(result["state"], dict(model.state_dict()))

    assert list(run.history) == ["loss", "Rank/mine"] and list(run.history.index) == list(range(1, 9))
    assert not run.history["Rank/mine"].any() and [one.name for one in run.previews(8)] == ["mel", "sound"]
    events = EventAccumulator(str(out / "trackers/tensorboard")).Reload()
    assert len(events.Scalars("loss")) == 8 and events.Tags()["audio"] == ["previews/sound"]
    page = Path(call("report", out, "--json")["report"]).read_text().replace(script(), "")
    assert page.count("<img") == 2 and "<audio" in page and "args.epochs" in page
    lock = run.directory.lock()
    assert Controls(run).state()["buttons"] == ["stop"]
    lock.release()
    assert call("watch", out, "--json")["step"] == 8
    tl.fit(Denoiser(), Points(), out=tmp_path / "fitted", steps=2)
    assert tl.runs(tmp_path).loc["run", "function"] == "train" and "<img" in tl.compare(tmp_path)._repr_html_()
    assert tl.compare([run]).shown == ["loss", "Rank/mine"] and run.checkpoints == []

    before = snapshot(out)
    for refused in [
        run.load,
        run.save,
        run.preview,
        lambda: run.set(lr=0.1),
        lambda: run.replay(1),
        lambda: run.fork(tmp_path / "fork"),
        lambda: run.export(tmp_path / "export"),
        lambda: tl.launch(train, data, 2, out=out),
        lambda: tl.fit(Denoiser(), Points(), out=out, steps=2),
        lambda: tl.fit(Denoiser(), Points(), out=out, steps=2, overwrite=True),
        lambda: tl.Run(tmp_path / "fitted").fork(out, steps=4, recipe=Denoiser(), train=Points()),
    ]:
        with pytest.raises(ValueError, match="launch") as error:
            refused()
        assert "resum" not in str(error.value)
    with pytest.raises(ValueError, match="Make the Accelerator"):
        tl.launch(lambda: used_accelerator.device, out=out, processes=2, overwrite=True)

    def mistaken():
        print("about to fail")
        if dist.get_rank() == 1:  # the group is there without being asked for
            raise KeyError("a typing mistake")
        dist.barrier()

    capfd.readouterr()
    with pytest.raises(tl.RunFailed, match=r"(?s)is kept.*Rank 1 raised.*a typing mistake"):
        tl.launch(mistaken, out=out, processes=2, overwrite=True)
    assert capfd.readouterr().out.splitlines()[1:] == ["about to fail"]
    assert snapshot(out) == before and not processes_of(out)

    def alone():
        dist.init_process_group("gloo")
        with multiprocessing.Pool(1) as pool:  # which ends its process with SIGTERM
            pool.apply_async(time.sleep, [60]), time.sleep(0.2)
        tl.log({"other": Accelerator(mixed_precision="bf16", cpu=True).num_processes, "plot": Figure()})
        return tl.stopping(), os.getpid()

    again = tl.launch(alone, out=out, overwrite=True)
    assert again.status == "finished" and again.result[0] is False and again.result[1] != os.getpid()
    assert again.rows() == {1: {"other": 1}} and len(list(out.rglob("mine.txt"))) == 3
    assert again.preview_steps == [1] and [one.name for one in again.previews()] == ["plot"]


def test_a_background_loop_stops_at_the_same_step_on_every_rank(tmp_path, capfd):
    @dataclass
    class Outcome:
        steps: list

    def train():
        init_process_group("gloo", world_size=2)
        rank, step = dist.get_rank(), 0
        while not tl.stopping():
            time.sleep(0.02 * rank)  # no collective holds the ranks together, so rank 0 runs ahead
            tl.log({"loss": 1 / (step := step + 1)}, step=step % 5)
            time.sleep(0.01)
        dist.all_gather_object(steps := [None, None], step)
        dist.destroy_process_group()
        print("left the loop:", tl.stopping())
        return Outcome(steps)

    run = tl.launch(train, out=tmp_path, processes=2, wait=False)
    try:
        with pytest.raises(ValueError, match=r"run\.wait"):
            run.result  # noqa: B018
        eventually(lambda: tl.Run(tmp_path).step > 20)
    finally:
        tl.Run(tmp_path).stop(wait=False)
    assert run.wait().status == "stopped" and type(run.result) is Outcome
    assert run.result.steps == [len(run.history)] * 2 and "went back" in run.warnings[0]
    assert "left the loop: True" in capfd.readouterr().out and not processes_of(tmp_path)
    with pytest.raises(ValueError, match=r"Only the Run that tl\.launch returned.*Outcome"):
        tl.Run(tmp_path).result  # noqa: B018


def test_an_interrupt_ends_a_loop_that_never_asks_even_if_it_holds_out(tmp_path, capfd):
    def train(caller):
        own_loop.PATIENCE = 1.5
        dist.barrier()
        if dist.get_rank() == 0:
            print("\n".join(map(str, range(100_000))))
            os.kill(caller, signal.SIGINT)
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            (tmp_path / f"saved-{dist.get_rank()}").touch()
        time.sleep(600)

    run = tl.launch(train, os.getpid(), out=tmp_path, processes=2)
    assert run.status == "stopped" and "tl.stopping" in run.reason and run.result is None
    assert len(list(tmp_path.glob("saved-*"))) == 2 and not processes_of(tmp_path)
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 1 + 1000 + 1 + 10 and lines[-1] == "99999" and "rank-0.stdout" in lines[1001]


def test_what_the_workers_of_fit_print_is_shown_once_and_tl_log_is_not_for_them(tmp_path, capfd):
    class Talker(Denoiser):
        def loss(self, batch):
            if tl.progress().step == 4:
                print("at step 4"), os.write(2, b"from compiled code\n")
            if tl.progress().step == 5:
                tl.log({"x": 1})
            return super().loss(batch)

    tl.fit(Talker(), Points(), out=tmp_path, steps=2)
    (tmp_path / "logs/rank-0.stdout").write_text("from an earlier call\n")
    capfd.readouterr()
    with pytest.raises(tl.RunFailed, match=r"training\.log"):
        tl.fit(Talker(), Points(), out=tmp_path, steps=6, processes=2)
    printed, errors = capfd.readouterr()
    assert printed.count("at step 4") == errors.count("from compiled code") == 1
    assert "earlier call" not in printed and "rank 0 of 2" not in printed + errors
    assert "at step 4" in (tmp_path / "logs/rank-0.log").read_text()


def test_a_call_on_ranks_returns_the_first_ranks_value_or_any_ranks_exception(capfd):
    @dataclass
    class Answer:
        ranks: list

        def scaled(self):
            return [factor * rank for rank in self.ranks]

    def gather(group):
        print("gathering")
        return Answer(group.gather(group.rank))

    def refuse(group):
        if group.rank == 1:
            raise ValueError("bad input")
        group.sum(0)

    factor = 1
    answer = call_on_ranks(gather, 2)
    factor = 10  # the class must still be the caller's own, whose methods see this
    assert type(answer) is Answer and answer.scaled() == [0, 10] and capfd.readouterr().out == "gathering\n"
    with pytest.raises(tl.RunFailed, match="Rank 1 raised") as error:
        call_on_ranks(refuse, 2)
    assert repr(error.value.__cause__) == "ValueError('bad input')"
