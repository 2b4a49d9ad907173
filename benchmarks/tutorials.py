"""Run the small tutorials at full length, as `trainlab new` hands them out, and check what they have learnt.

CI runs them for a few steps only. The figures in docs/quality.md come from here.
"""

import sys
import tempfile
from pathlib import Path

import nbformat
import papermill
from quality import RELATIONS

from trainlab.cli.starters import write_starter

# A figure, as an expression in the notebook's own variables, and its target.
TARGETS = {
    "first_recipe": ("distances['samples'] / distances['noise']", "<", 0.5),
    "gan": ("shares.min()", ">", 0.04),
    "own_loop": ("scores['restored'] - scores['noisy']", ">", 5),
}


def figure_of(name: str, expression: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        notebook = nbformat.read(file := write_starter(name, Path(folder))["notebook"], 4)
        notebook.cells.append(nbformat.v4.new_code_cell(f"print(float({expression}))"))
        nbformat.write(notebook, file)
        done = papermill.execute_notebook(file, None, cwd=folder, progress_bar=False)
    return float(done.cells[-1].outputs[0].text)


def meets(name: str, expression: str, relation: str, target: float) -> bool:
    figure = figure_of(name, expression)
    is_met = RELATIONS[relation](figure, target)
    print(f"{'met' if is_met else 'MISSED'}: {name}: {expression} {figure:.3f} {relation} {target}", flush=True)
    return is_met


if __name__ == "__main__":
    sys.exit(not all([meets(name, *target) for name, target in TARGETS.items()]))
