"""The project's own promises: a light import, the set-up's messages, the export check and the manual's examples."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainlab as tl

ROOT = Path(__file__).parents[1]


def test_importing_is_light():
    script = """
import sys
sys.addaudithook(lambda event, _: event == "socket.connect" and sys.exit("network"))
import trainlab
assert "torch" not in sys.modules
from trainlab import *
import torch
assert not torch.cuda.is_initialized()
heavy = {"wandb", "torchaudio", "transformers", "accelerate", "matplotlib", "ipywidgets", "pandas"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "fails_on, message",
    [("version_info", "needs Python 3.11 or newer"), ("ensurepip", "lacks venv"), (None, "was not found")],
)
def test_an_unfit_python_gets_a_plain_message(tmp_path, fails_on, message):
    python = tmp_path / "python"
    if fails_on:
        python.write_text(f'#!/bin/sh\ncase "$*" in *{fails_on}*) exit 1;; esac\n')
        python.chmod(0o755)
    done = subprocess.run(["sh", ROOT / "scripts/make_venv.sh", python], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / ".venv").exists()


def test_the_export_check_notices_an_edit(tmp_path):
    for name in ("nbs", "trainlab"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("runs", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "trainlab/engine/fit.py").open("a") as file:
        file.write("edited = True\n")
    problems = runpy.run_path(ROOT / "scripts/check_export.py")["problems"](tmp_path)
    assert problems == ["trainlab/engine/fit.py is not what the notebooks export"]


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/extending.md", "docs/lab.md"])
def test_the_manuals_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=tmp_path, check=True)
    runs = [tl.Run(path) for path in (tmp_path / "runs").iterdir()]
    assert runs and all(run.status == "finished" for run in runs)
