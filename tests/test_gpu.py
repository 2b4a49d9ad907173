"""The GPU path. Each test runs in a fresh interpreter, because the rest of the suite hides the GPUs.

With $TRAINLAB_SIMULATE set, those that the simulated device can run are rehearsed on it.
"""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

START = """
import os, sys, torch, trainlab as tl
if "TRAINLAB_SIMULATE" in os.environ:
    import simulated
    simulated.forbid_waits_on_request(simulated.install())
from toys import *
out = sys.argv[1]
if torch.cuda.device_count() < int(sys.argv[2]):
    sys.exit(77)
"""
SCRIPTS = {
    "launch after using CUDA": (
        1,
        """
recipe = Denoiser().cuda()
recipe.loss(torch.ones(2, 4).cuda()).backward()
here = tl.fit(Denoiser(), Points(), Points(9), out=out + "/a", steps=9, ema=0.5, workers=1)
away = tl.fit(recipe, Points(), Points(9), out=out + "/b", steps=9, ema=0.5, wait=False).wait()
assert_close_weights(here, away)
assert recipe.net[0].weight.is_cuda and "cuda" in (away.path / "logs/rank-0.log").read_text()
""",
    ),
    "segmentation in mixed precision": (
        1,
        """
from trainlab.recipes.segmentation.commands import evaluate, experiment
for precision in ("bf16", "fp16"):
    setup = experiment(timestep_sampler="loss-second-moment")
    run = setup.fit(out=f"{out}/{precision}", steps=400, precision=precision)
    scores = evaluate(run)
    assert scores["ged"] < scores["baseline"]["image_blind"]["ged"]
""",
    ),
    "no waiting between logging steps": (
        1,
        """
class Strict(Denoiser):
    def loss(self, batch):
        step = tl.progress().step
        torch.cuda.set_sync_debug_mode("error" if 12 <= step < 19 else "default")
        return super().loss(batch * (torch.nan if step == 15 else 1))

for precision in ("fp32", "tf32", "bf16", "fp16"):
    rarely = dict.fromkeys(["log_every", "valid_every", "save_every", "sample_every"], 20)
    run = tl.fit(Strict(), Points(), out=f"{out}/{precision}", steps=20, clip=1, ema=0.9, precision=precision, **rarely)
    assert run.latest["train/skipped"] >= 1 and all(value.isfinite().all() for value in run.weights().values())
""",
    ),
    "callbacks do not wait either": (
        1,
        """
class Busy(tl.Callback):
    def before_step(self, training):
        torch.cuda.set_sync_debug_mode("error" if 12 <= training.step < 19 else "default")
        training.recipe.net[0].requires_grad_(training.step > 5)
        training.set(lr=0.01 / training.step)

    def after_step(self, training):
        training.log({"size": training.recipe.net[0].weight.norm()})

rarely = dict.fromkeys(["log_every", "valid_every", "save_every", "sample_every"], 20)
callbacks = [Busy(), tl.EarlyStopping(), tl.Plateau()]
run = tl.fit(Denoiser(), Points(), Points(9), out=out, steps=20, time_limit="1h", callbacks=callbacks, **rarely)
assert run.history["size"].count() == 20
""",
    ),
    "an exact resume": (
        1,
        """
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
from importlib import import_module
small = {"image": dict(embedder="random", synthetic_pairs=16, sample_steps=1), "portrait": dict(stage="full")}
for name, changes in small.items():
    def fit(folder, steps):
        setup = import_module(f"trainlab.recipes.{name}.commands").experiment(**changes)
        setup.valid, type(setup.recipe).previews = None, tl.Recipe.previews
        constant = dict(batch_size=2, schedule="constant", warmup=0, monitor="valid/loss")
        return setup.fit(out=f"{out}/{name}-{folder}", steps=steps, **constant)
    fit("resumed", 2)
    assert_identical(fit("resumed", 4).weights(), fit("unbroken", 4).weights())
""",
    ),
    "memory is given back": (
        1,
        """
for name in ("first", "second"):  # the first leaves cuBLAS its workspace
    before = torch.cuda.memory_reserved()
    tl.fit(recipe := Denoiser(5_000_000), Points(), out=f"{out}/{name}", steps=2, batch_size=2)
assert recipe.net[0].weight.is_cpu and torch.cuda.memory_reserved() - before < 50e6
""",
    ),
    "restarting": (
        1,
        """
Path(out, "kill-6").touch()
runs = [tl.fit(Accident(out), Points(), out=f"{out}/{n}", steps=9, save_every=4, restarts=n) for n in (1, 0)]
assert_close_weights(*runs)
assert len(runs[0].warnings) == 1
""",
    ),
    "choosing devices": (
        2,
        """
alone = tl.fit(Denoiser(), Points(), out=out + "/a", steps=9, micro_batch=16, device="cuda:1")
assert torch.cuda.max_memory_allocated(0) == 0 == torch.cuda.current_device()
both = tl.fit(Denoiser(), Points(), out=out + "/b", steps=9, device=["cuda:1", "cuda:0"])
assert_close_weights(alone, both)
assert "on cuda:1" in (both.path / "logs/rank-0.log").read_text()
""",
    ),
    "compiling": (
        1,
        """
assert_close_weights(*(tl.fit(Denoiser(), Points(), out=f"{out}/{n}", steps=9, compile=n) for n in (False, True)))
""",
    ),
    "running out of memory": (
        1,
        """
class Hungry(Denoiser):
    def loss(self, batch):
        torch.empty(len(batch), torch.cuda.mem_get_info()[1] // 12, dtype=torch.uint8, device=batch.device)
        return super().loss(batch)

assert tl.fit(Hungry(), Points(), Points(), out=out, steps=3, micro_batch="auto").settings["micro_batch"] <= 8
""",
    ),
    "sharding": (
        2,
        """
from test_sharding import deep
settings = dict(steps=9, micro_batch=8, clip=0.5, ema=0.5)
plain = tl.fit(*deep(), out=out + "/a", **settings)
tl.fit(*deep(), out=out + "/b", processes=2, shard=True, **settings | {"steps": 4})
sharded = tl.fit(*deep(), out=out + "/b", processes=2, shard=True, **settings).weights(ema=0.5)
torch.testing.assert_close(sharded | {"held": 0}, plain.weights(ema=0.5) | {"held": 0}, rtol=1e-4, atol=1e-5)
""",
    ),
    "the image preset, sharded": (
        2,
        """
from trainlab.recipes.image.commands import experiment
stand_ins = dict(embedder="random", autoencoder="fitted", latent_scale=None, image_size=128)
setup = experiment(None, "paper", synthetic_pairs=16, **stand_ins)
run = setup.fit(out=out, steps=2, batch_size=4, micro_batch=2, processes=2, shard=True, keep=0)
assert run.history["train/loss"].notna().all() and not run.warnings
""",
    ),
    "a failure and a hang over NCCL": (
        2,
        """
import pytest
from test_faults import Faulty, Stuck
os.environ["FAULT_AT"] = out + "/moment"
with pytest.raises(tl.RunFailed, match="Rank 1 raised"):
    tl.fit(Faulty(), Points(), out=out + "/a", steps=9, processes=2)
with pytest.raises(tl.RunFailed, match="Rank 0 hangs here"):
    tl.fit(Stuck(), Points(), out=out + "/b", steps=9, processes=2, micro_batch=11, timeout=10)
""",
    ),
    "synchronised batch norm": (
        2,
        """
class Normalised(tl.Recipe):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)

    def loss(self, batch):
        return (self.norm(batch) - batch).square().mean()

assert_close_weights(*(tl.fit(Normalised(), Points().points, out=f"{out}/{n}", steps=9, processes=n) for n in (1, 2)))
""",
    ),
}


NEED_A_REAL_ONE = {
    "segmentation in mixed precision",
    "launch after using CUDA",
    "memory is given back",
    "restarting",
    "compiling",
    "running out of memory",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_gpus(name, tmp_path, gpu_environment):
    if "TRAINLAB_SIMULATE" in gpu_environment and name in NEED_A_REAL_ONE:
        pytest.skip("cannot be simulated")
    gpus, script = SCRIPTS[name]
    words = [sys.executable, "-c", START + script, tmp_path, str(gpus)]
    done = subprocess.run(words, cwd=Path(__file__).parent, env=gpu_environment, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(f"needs {gpus} GPU(s)")
    assert done.returncode == 0, done.stderr
