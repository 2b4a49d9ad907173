"""The segmentation recipe on the real loop."""

import shutil

import pytest
import torch
from toys import assert_close_weights, assert_same_run

from trainlab.recipes.segmentation.commands import experiment

TINY = dict(image_size=16, width=8, multipliers=(1, 2), respacing="3", timesteps=25, dropout=0.1)


def test_the_paper_preset_builds_the_published_network_and_takes_a_step(tmp_path):
    setup = experiment(preset="paper")
    recipe = setup.recipe
    counts = [sum(p.numel() for p in net.parameters()) for net in (recipe.unet, recipe.prior, recipe.posterior)]
    assert counts == [85_603_842, 1_368_108, 1_368_108] and setup.train[0]["image"].shape == (4, 128, 128)
    before = recipe.prior.head.weight.clone()
    setup.valid = None
    run = setup.fit(out=tmp_path / "run", steps=1, batch_size=1, ema=(), workers=0)
    assert run.history.loc[1, "train/mse"] == pytest.approx(1, abs=0.05)
    assert recipe.unet.head[-1].weight.any() and not torch.equal(recipe.prior.head.weight, before)
    shutil.rmtree(run.path)  # a gigabyte


def test_the_loss_aware_sampler_resumes_exactly_and_ignores_the_process_count(tmp_path):
    def fit(name, steps, **more):
        setup = experiment(**TINY, timestep_sampler="loss-second-moment")
        settings = dict(batch_size=64, micro_batch=16, lr=1e-4, schedule="constant", warmup=0, valid_every=10, ema=0.9)
        return setup.fit(out=tmp_path / name, steps=steps, log_every=1, **settings, **more)

    whole = fit("whole", 14)
    assert whole.weights(10)["times.seen"].min() >= 10 and whole.weights()["times.seen"].sum() == 14 * 64
    fit("resumed", 10)
    assert_same_run(fit("resumed", 14), whole)
    assert_close_weights(fit("two", 14, processes=2), whole)


def test_a_changed_config_is_refused_and_a_run_is_rebuilt_from_its_config(tmp_path):
    setup = experiment(**TINY, valid_samples=2)
    run = setup.fit(out=tmp_path, steps=2, monitor="max:valid/hm_iou", precision="bf16")
    loaded = run.load("best")
    assert loaded.config == setup.recipe.config and loaded.image_std == setup.recipe.image_std != 1
    with pytest.raises(ValueError, match=r"config.kl_weight +0.001 +\| 0.01"):
        experiment(**TINY, valid_samples=2, kl_weight=0.01).fit(out=tmp_path, steps=2)
