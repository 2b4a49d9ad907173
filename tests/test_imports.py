"""Imports run one way. Those inside functions count too, and so do modules that are named in strings."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = ["base", "contract", "data", "store", "train", "launch", "session"]  # each may import those before it
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in ROOT.glob("trainlab/**/*.py")
    if not file.name.startswith("_")
}


def named_in(source, package):
    """Every dotted name that `source` imports or mentions in a string."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join([*home, *filter(None, [node.module]), alias.name]) for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield from re.findall(r"\btrainlab\.(?:engine|blocks|lab|cli|recipes)[\w.]*", node.value)


def imports_of(module):
    for name in named_in(MODULES[module].read_text(), module.split(".")[:-1]):
        if found := {name, name.rpartition(".")[0]} & MODULES.keys():
            yield from found
        elif name.count(".") > 1 and name.startswith("trainlab."):
            # Only the table of built-in recipes may put a module's name together.
            assert (module, name) == ("trainlab.builtin", "trainlab.recipes."), f"{module} names no module in {name}"


IMPORTS = {module: set(imports_of(module)) for module in MODULES}


def layer_of(module):
    parts = module.split(".")
    return ".".join(parts[1:3]) if parts[1] in ("engine", "recipes") else parts[1]


def layers_below(layer):
    kind, _, folder = layer.partition(".")
    folders = ENGINE[: ENGINE.index(folder)] if kind == "engine" else ENGINE
    below = {"builtin", *(f"engine.{name}" for name in folders)}
    return set() if kind == "builtin" else below | {"blocks"} if kind == "recipes" else below


def test_every_kind_of_import_is_seen():
    source = 'def f():\n    from ..store import a\n    import trainlab.lab.b\n    run("from trainlab.cli.c import d")'
    found = set(named_in(source, ["trainlab", "engine", "base"]))
    assert found == {"trainlab.engine.store.a", "trainlab.lab.b", "trainlab.cli.c"}


def test_imports_run_one_way():
    crossings = {
        (module, target)
        for module, targets in IMPORTS.items()
        for target in targets
        if layer_of(module) != "cli" and layer_of(target) not in {layer_of(module), *layers_below(layer_of(module))}
    }
    # The seam to the views, and the command that starts a tracker's own process.
    assert crossings == {
        ("trainlab.engine.session.start", "trainlab.lab.watch"),
        ("trainlab.engine.launch.trackers", "trainlab.lab.trackers"),
    }


def test_no_imports_run_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_the_engine_has_seven_small_folders():
    sizes = [sum(layer_of(module) == f"engine.{name}" for module in MODULES) for name in ENGINE]
    assert max(sizes) <= 12 and sum(sizes) == sum(module.startswith("trainlab.engine.") for module in MODULES)


@pytest.mark.cold
def test_a_preset_trains_without_the_packages_that_a_bare_gpu_image_lacks(tmp_path):
    script = """
import sys
sys.modules |= dict.fromkeys(["braceexpand", "pydantic", "torchdata", "fastcore", "IPython", "ipywidgets", "optuna"])
from trainlab.cli.main import main
sys.exit(main("train text --preset short-brackets --steps 1 --sample-steps 1".split()))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
