"""Choosing a device, and what the engine does on a GPU. The GPU is simulated; `test_gpu.py` needs a real one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from simulated import needs_simulated_device, run_simulated
from toys import Denoiser, Points

import trainlab as tl
from trainlab.blocks.prepared import cached
from trainlab.engine.base.devices import choose_devices, default_device
from trainlab.engine.base.processes import devices_here
from trainlab.engine.launch.supervisor import reserve_port


def pretend(monkeypatch, kind, count):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)


def names(devices):
    return " ".join(map(str, devices))


def test_each_process_gets_the_device_that_was_asked_for(monkeypatch):
    pretend(monkeypatch, "cuda", 4)
    assert names(choose_devices(None, 2)) == names(choose_devices("cuda", 2)) == "cuda:0 cuda:1"
    assert names(choose_devices([3, "cuda:2"], 2)) == names(choose_devices("cuda:3,cuda:2", 2)) == "cuda:3 cuda:2"
    assert names(choose_devices(torch.device("cuda:1"))) == "cuda:1" and names(choose_devices("cpu", 2)) == "cpu cpu"
    for given, processes, said in [
        (None, 5, "has 4 GPUs"),
        ("cuda:4", 1, "Choose from: cpu, cuda, cuda:0"),
        ("mps", 1, "not a device that PyTorch finds"),
        ("cuda:1", 2, "one for each process"),
        (["cuda:1", "cuda:1"], 2, "its own GPU"),
        (["cuda:1", "cpu"], 2, "its own GPU"),
    ]:
        with pytest.raises(ValueError, match=said):
            choose_devices(given, processes)
    pretend(monkeypatch, "mps", 1)
    assert default_device().type == "mps" and names(choose_devices(None, 2)) == "cpu cpu"


def test_a_launchers_rank_has_its_own_gpu_before_any_group_is_formed(monkeypatch):
    for name, value in dict(RANK="3", LOCAL_RANK="1", WORLD_SIZE="4", LOCAL_WORLD_SIZE="2").items():
        monkeypatch.setenv(name, value)
    pretend(monkeypatch, "cuda", 8)
    assert str(default_device()) == names(devices_here("cuda", 4)) == "cuda:1"
    assert [names(devices_here(given, 4)) for given in ([4, 5], [4, 5, 6, 7], "cpu")] == ["cuda:5", "cuda:7", "cpu"]
    pretend(monkeypatch, "cuda", 1)  # a scheduler shows each process only its own
    assert str(default_device()) == "cuda:0"


def test_one_process_prepares_the_data_while_the_others_wait():
    builders = []

    def build(folder):
        builders.append(threading.get_ident())
        time.sleep(0.3)
        return {}

    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cached("test", "shared by four", build), range(4)))
    assert len(builders) == len(folders) == 1


def test_a_list_of_devices_gives_the_number_of_processes(tmp_path, call):
    call("train", "test_sharding:deep", "--steps=2", "--device=cpu,cpu", f"--out={tmp_path / 'run'}")
    assert tl.Run(tmp_path / "run").settings["processes"] == 2
    with pytest.raises(ValueError, match="device='cuda' is not a device"):
        tl.fit(Denoiser(), Points(), out=tmp_path / "other", steps=1, device="cuda")
    assert not (tmp_path / "other").exists()


ENGINE = """
import sys, warnings, pytest, torch, trainlab as tl
from torch import nn
from toys import *

out, emptied = sys.argv[1], []
torch.cuda.empty_cache = lambda: emptied.append(True)
warnings.simplefilter("error", UserWarning)
simulated.options["float64"] = False

class Taught(Denoiser):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    def frozen_modules(self):
        return [self.teacher]
    def loss(self, batch):
        seen.append((batch.device.type, torch.backends.cudnn.allow_tf32))
        return super().loss(self.teacher(batch))

def places(recipe):
    return [{x.device.type for x in part.state_dict().values()} for part in (recipe.net, recipe.teacher)]

# Whatever the call, each part comes back where it was, and the cache is emptied.
for where in (("cpu", "cpu"), ("cuda", "cuda"), ("cuda", "cpu")):
    recipe, seen, folder = Taught(), [], f"{out}/{'-'.join(where)}"
    recipe.net.to(where[0]), recipe.teacher.to(where[1])
    settings = dict(out=folder, ema=0.5, ema_snapshots=2, save_every=2)
    calls = {
        "fit": lambda: tl.fit(recipe, Points(), Points(9), steps=4, **settings),
        "resume": lambda: tl.fit(recipe, Points(), Points(9), steps=6, **settings),
        "validate": lambda: done["resume"].validate(Points(9)),
        "predict": lambda: done["resume"].predict(lambda model, batch: model.net(batch), Points(9)),
        "replay": lambda: done["resume"].replay(5),
        "sweep": lambda: done["resume"].sweep_ema(lengths=[0.1]),
        "check": lambda: tl.check(recipe, Points(), seconds=0),
    }
    done = {}
    for name, call in calls.items():
        emptied.clear()
        done[name] = call()
        assert places(recipe) == [{one} for one in where] and emptied, (name, where, places(recipe))
    assert set(seen) == {("cuda", False)} and torch.backends.cudnn.allow_tf32
    assert done["replay"].batches[0].device == done["replay"].recipe.net[0].weight.device
    assert done["replay"].loss == done["replay"].logged and done["predict"][0].is_cpu

run = done["resume"]
assert run.load(into=Taught()).net[0].weight.is_cpu and run.load(into=Taught(), device="cuda").net[0].weight.is_cuda
assert tl.load(run.export(f"{out}/export"), into=Taught(), device=0).teacher[0].weight.is_cuda

# device="cpu" leaves the GPU alone, also in what the returned run does.
seen, launched = [], simulated.launches.total()
run = tl.fit(Taught(), Points(), out=f"{out}/cpu", steps=2, device="cpu")
run.validate(Points(9)), run.replay(1), run.fork(f"{out}/fork", steps=3)
assert simulated.launches.total() == launched and {kind for kind, _ in seen} == {"cpu"}

# The engine waits for nothing between logging steps, and once a step if there are notes.
class Counted(tl.Callback):
    def before_step(self, training):
        if training.step == 4:
            simulated.waits.clear()
        if training.step == 9:
            self.waits = dict(simulated.waits)

class Noted(Denoiser):
    def loss(self, batch):
        return tl.Loss(super().loss(batch).value, notes=batch.mean())
    def after_step(self, notes):
        assert len(notes) == 4 and all(note.is_cuda for note in notes)

simulated.options["float64"] = True  # which PyTorch's gradient scaler needs on CUDA
rarely = dict.fromkeys(["log_every", "valid_every", "save_every", "sample_every"], 10)
for kind, precision, most in [(Denoiser, "fp32", 0), (Denoiser, "bf16", 0), (Denoiser, "fp16", 0), (Noted, "bf16", 5)]:
    given = dict(micro_batch=8, clip=1, ema=0.9, precision=precision, callbacks=[counted := Counted()], **rarely)
    tl.fit(kind(), Points(), out=f"{out}/{kind.__name__}-{precision}", steps=10, **given)
    assert sum(counted.waits.values()) == most, (precision, counted.waits)

torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation
with pytest.warns(UserWarning, match="only emulates bf16"):
    tl.fit(Denoiser(), Points(), out=f"{out}/old card", steps=1, precision="bf16")
"""


@needs_simulated_device
def test_the_engine_on_a_simulated_gpu(tmp_path):
    run_simulated(ENGINE, tmp_path)


RANK = """
import os, sys, warnings, pytest, torch, trainlab as tl
from torch import nn
from toys import *
from test_sharding import Tall

out, rank, port = sys.argv[1:]
os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
torch.distributed.init_process_group("gloo")
simulated.install_distributed()
simulated.options["float64"] = True

class NormThenReLU(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()

class Normalised(Denoiser):
    def __init__(self):
        super().__init__()
        self.plain, self.fused, self.judge = nn.BatchNorm1d(4), NormThenReLU(4), nn.BatchNorm1d(4)
    def frozen_modules(self):
        return [self.judge]
    def loss(self, batch):  # the synchronised layer has no kernel here, so it is only looked at
        assert self.fused(batch).min() >= 0 and type(self.judge) is nn.BatchNorm1d
        return tl.Loss(super().loss(batch).value, logs={"synced": type(self.plain) is nn.SyncBatchNorm})

for asked in (True, False):
    recipe = Normalised()
    run = tl.fit(recipe, Points(), out=f"{out}/{asked}", steps=2, sync_batch_norm=asked)
    assert run.latest["train/synced"] == asked == any("fused is a subclass" in text for text in run.warnings)
    assert type(recipe.plain) is nn.BatchNorm1d and len(run.warnings) == asked, run.warnings

settings = dict(batch_size=8, precision="bf16", ema=0.5, clip=1)
plain = tl.fit(Tall(), Points(), Points(5), out=f"{out}/plain", steps=4, **settings)
for steps in (2, 4):
    sharded = tl.fit(Tall(), Points(), Points(5), out=f"{out}/sharded", steps=steps, shard=True, **settings)
assert_close_weights(sharded, plain, ema=0.5)
assert sharded.latest["valid/loss"] == pytest.approx(plain.latest["valid/loss"], rel=1e-3) and not sharded.warnings
"""


@needs_simulated_device
def test_two_ranks_on_simulated_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with reserve_port() as holder, ThreadPoolExecutor() as pool:
        port = holder.getsockname()[1]
        list(pool.map(lambda rank: run_simulated(RANK, tmp_path, rank, port, timeout=120), range(2)))
