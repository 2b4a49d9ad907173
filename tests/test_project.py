"""The project's own promises: a light import, the set-up's messages, the export, the layers and the wheel."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import PIL.Image
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from trainlab.cli.starters import starters, write_starter

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.cold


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
    with (tmp_path / "trainlab/engine/session/fit.py").open("a") as file:
        file.write("edited = True\n")
    problems = runpy.run_path(ROOT / "scripts/check_export.py")["problems"](tmp_path)
    assert problems == ["trainlab/engine/session/fit.py is not what the notebooks export"]


def test_stored_outputs_are_kept_only_where_a_notebook_draws(tmp_path):
    outputs = runpy.run_path(ROOT / "scripts/outputs.py")
    (folder := tmp_path / "nbs").mkdir()
    drawing = "import matplotlib.pyplot as plt\nplt.plot([0, 1]);"
    sources = {"draws": drawing, "leaks": f"{drawing}\nprint('/home/someone/run')", "plain": "1 + 1"}
    for name, source in sources.items():
        stale = new_output("stream", text="2")
        nbformat.write(new_notebook(cells=[new_code_cell(source, outputs=[stale])]), folder / f"{name}.ipynb")

    def complaints():
        return [" ".join(problem.split()[:3]) for problem in outputs["problems"](tmp_path)]

    assert complaints() == [
        "nbs/draws.ipynb draws, and",
        "nbs/leaks.ipynb draws, and",
        "nbs/plain.ipynb holds outputs,",
    ]
    for file in folder.iterdir():
        outputs["refresh"](file)
        outputs["clear"](file)
    assert complaints() == ["nbs/leaks.ipynb shows a"]


def test_an_experiment_is_stored_with_relative_paths_and_gives_the_gallery_its_picture(tmp_path):
    outputs = runpy.run_path(ROOT / "scripts/outputs.py")
    for folder in ("nbs/experiments", "docs/gallery"):
        (tmp_path / folder).mkdir(parents=True)
    cells = [
        new_code_cell("import os, PIL.Image\nprint(os.path.abspath('runs/a'))"),
        new_code_cell("PIL.Image.new('RGBA', (3, 2))", metadata={"tags": ["gallery"]}),
        new_code_cell("print('/home/someone')", metadata={"tags": ["not-stored"]}),
    ]
    nbformat.write(new_notebook(cells=cells), file := tmp_path / "nbs/experiments/toy.ipynb")
    outputs["refresh"](file, tmp_path)
    assert outputs["problems"](tmp_path) == [] and nbformat.read(file, 4).cells[0].outputs[0].text == "runs/a\n"
    with PIL.Image.open(picture := tmp_path / "docs/gallery/toy.png") as stored:
        assert stored.convert("RGB").getcolors() == [(6, (255, 255, 255))]
    picture.write_bytes(b"")
    assert "has another picture" in outputs["problems"](tmp_path)[0]


def test_starters_are_handed_out_clean(tmp_path):
    for name, source in starters().items():
        stored, copy = nbformat.read(source, 4), nbformat.read(write_starter(name, tmp_path)["notebook"], 4)
        nbformat.validate(copy)
        assert any(cell.get("outputs") for cell in stored.cells) and not any(cell.get("outputs") for cell in copy.cells)
        for before, after in zip(stored.cells, copy.cells, strict=True):
            assert after.metadata == before.metadata and not re.search(r"\]\((?!https:)[\w./]+[)#]", after.source)
            assert after.source == before.source or after.cell_type == "markdown"


def test_links_in_the_notebooks_lead_somewhere():
    links = [
        (file, target)
        for file in runpy.run_path(ROOT / "scripts/outputs.py")["notebooks"]()
        for cell in json.loads(file.read_bytes())["cells"]
        if cell["cell_type"] == "markdown"
        for target in re.findall(r"\]\(([\w./]+\.(?:ipynb|md))[)#]", "".join(cell["source"]))
    ]
    assert links and [(file, target) for file, target in links if not (file.parent / target).exists()] == []


def test_help_and_new_answer_without_torch(tmp_path):
    script = """
import sys
from trainlab.cli.main import main
assert main(["--help"]) == main(["new"]) == main(["new", "speech"]) == 0 and main(["new"]) == 2
assert main(["new", "--project", "mine"]) == 0 and main(["new", "--project", "torch"]) == 2
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["first_recipe.ipynb", "mine", "speech.ipynb"]


def test_a_wheel_built_from_the_sdist_is_complete(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "__pycache__", "_site", "build", "dist", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-x", source], check=True, capture_output=True)
    names = set((wheel := zipfile.ZipFile(next(source.glob("dist/*.whl")))).namelist())
    wanted = {str(file.relative_to(ROOT)) for file in ROOT.glob("trainlab/**/*.py")} | {"trainlab/py.typed"}
    wanted |= {f"trainlab/starters/{file.name}" for file in ROOT.glob("nbs/experiments/*.ipynb")}
    assert wanted <= names and any(name.endswith("LICENSE") for name in names)

    wheel.extractall(tmp_path / "installed")
    for home, project in ((tmp_path / "installed", tmp_path / "a"), (ROOT, tmp_path / "b")):
        words = [sys.executable, "-m", "trainlab", "new", "--project", "mine", "--out", project]
        subprocess.run(words, cwd=home, check=True)
    assert subprocess.run(["diff", "-r", "a", "b"], cwd=tmp_path).returncode == 0 and (tmp_path / "a/mine").is_dir()


def test_the_benchmarks_still_import():
    """CI measures nothing, but a name that has moved must not break them unnoticed."""
    folders = [ROOT / "benchmarks", ROOT / "benchmarks/speed"]
    modules = [file.stem for folder in folders for file in folder.glob("[a-z]*.py")]
    program = f"import sys; sys.path += sys.argv[1:]; import {', '.join(modules)}"
    done = subprocess.run([sys.executable, "-c", program, *folders], capture_output=True, text=True)
    assert "soak" in modules and done.returncode == 0, done.stderr
