"""benchmarks/parity.py passes on the reference outputs of the authors' networks, and fails once a weight is changed."""

import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from trainlab.builtin import BUILTINS

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "reference"
needs_cases = pytest.mark.skipif(not REFERENCE.is_dir(), reason="the authors' outputs are not in ../shared/reference")


@pytest.fixture
def parity(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("parity")


@needs_cases
@pytest.mark.parametrize("recipe", BUILTINS)
@pytest.mark.parametrize("pattern", ["case-*", "published-layout*.json"])
def test_every_case_and_published_layout_passes(parity, recipe, pattern):
    assert parity.main([recipe, *map(str, sorted((REFERENCE / recipe).glob(pattern)))]) == 0


@needs_cases
@pytest.mark.parametrize("recipe", BUILTINS)
def test_a_changed_weight_fails(parity, recipe, tmp_path, capsys):
    case = shutil.copytree(REFERENCE / recipe / "case-1", tmp_path / "case", copy_function=shutil.copyfile)
    case.chmod(0o700)
    weights = load_file(case / "weights.safetensors")
    largest = max(weights, key=lambda name: weights[name].numel())
    save_file(weights | {largest: weights[largest].flip(0)}, case / "weights.safetensors")
    assert parity.main([recipe, str(case)]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_a_comparison_cannot_pass_by_accident(parity):
    comparison, values = import_module("parity_checks.cases").Comparison, torch.tensor([0.0, 100.0])
    assert comparison("close", values * (1 + 1e-5), values, relative=1e-4).passes
    assert not comparison("far", values * (1 + 1e-5), values, absolute=1e-4).passes
    assert not comparison("no number", values * torch.nan, values, relative=1e-4).passes
    assert not comparison("other shape", values[None], values, absolute=1e-4).passes
    assert not comparison("empty", values[:0], values[:0], absolute=1e-4).passes
