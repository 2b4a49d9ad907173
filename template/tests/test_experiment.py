"""The experiment's notebook runs from top to bottom in a fresh kernel, and its model learns."""

from pathlib import Path

import papermill

import trainlab as tl

NOTEBOOKS = Path(__file__).parents[1] / "nbs"


def test_the_experiment_learns(tmp_path):
    parameters = {"steps": 500, "out": str(tmp_path / "run")}
    papermill.execute_notebook(NOTEBOOKS / "02_experiment.ipynb", tmp_path / "done.ipynb", parameters, cwd=NOTEBOOKS)

    run = tl.Run(tmp_path / "run")
    assert (run.status, run.step) == ("finished", 500)
    assert run.latest["valid/loss"] < 0.1
    assert [preview.name for preview in run.previews()] == ["samples", "pixel values"]
