"""The GPU path. Each test runs in a fresh interpreter, because the rest of the suite hides the GPUs."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

START = """
import sys, torch, trainlab as tl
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


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_gpus(name, tmp_path, gpu_environment):
    gpus, script = SCRIPTS[name]
    words = [sys.executable, "-c", START + script, tmp_path, str(gpus)]
    done = subprocess.run(words, cwd=Path(__file__).parent, env=gpu_environment, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(f"needs {gpus} GPU(s)")
    assert done.returncode == 0, done.stderr
