"""Each recipe trains, previews, scores and samples on the simulated GPU, in bf16. A step's waits are counted."""

import json
from importlib import import_module

import pytest
from simulated import needs_simulated_device, run_simulated

every_recipe = pytest.mark.parametrize("recipe", ["text", "segmentation", "speech", "image", "portrait"])

TOUR = """
import sys, simulated_recipes
simulated_recipes.main(simulated, getattr(simulated_recipes, sys.argv[1]), sys.argv[2])
"""


@needs_simulated_device
@every_recipe
def test_a_recipe_runs_on_the_device_and_waits_only_for_notes(recipe, tmp_path):
    run_simulated(TOUR, recipe, tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report) >= 2 and all(step["launches"] > 100 for step in report.values())
    for name, step in report.items():
        has_notes = name.startswith("loss-aware")  # which reach `after_step` only if the update was finite
        assert sum(step["waits"].values()) <= has_notes, (name, step["waits"])


@every_recipe
def test_the_paper_presets_load_their_data_in_workers(recipe):
    paper = import_module(f"trainlab.recipes.{recipe}.config").presets.find("paper")
    variants = [settings for _, settings in paper.variants.values()] or [{}]
    assert all((paper.settings | settings)["workers"] > 0 for settings in variants)
