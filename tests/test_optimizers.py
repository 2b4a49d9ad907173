"""Several optimisers on one backward pass, and PyTorch's schedulers, each beside a plain loop."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon
from torch.optim import lr_scheduler as schedulers
from toys import Denoiser, assert_same_run, fit_until

import trainlab as tl

DATA = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
SETTINGS = dict(steps=12, batch_size=8, lr=0.02, clip=0.5, log_every=1)


class Fitting(Denoiser):
    """No noise, so that a plain loop on the whole data makes the same updates."""

    def __init__(self, build):
        super().__init__()
        self.net[2], self._build = nn.Identity(), build

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean()

    def optimizers(self, lr):
        return self._build(self, lr)


def plain_loop(recipe, optimizers, scheduler=None, steps=12):
    rates = []
    for _ in range(steps):
        recipe.loss(DATA).backward()
        nn.utils.clip_grad_norm_(recipe.parameters(), 0.5)
        rates.append(optimizers[0].param_groups[0]["lr"])
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return rates


def muon_beside_adamw(recipe, lr):
    matrices, others = ([p for p in recipe.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [Muon(matrices, lr), AdamW(others, lr / 2, fused=True)]


@pytest.mark.parametrize("processes", [1, 2])
def test_muon_and_adamw_share_one_backward_pass(tmp_path, monkeypatch, processes):
    plain_loop(plain := Fitting(None), muon_beside_adamw(plain, 0.02))
    given = SETTINGS | {"processes": processes}
    unbroken = tl.fit(Fitting(muon_beside_adamw), DATA, out=tmp_path / "unbroken", **given)
    torch.testing.assert_close(unbroken.weights(), plain.state_dict(), rtol=0, atol=2e-3)  # Muon works in bf16
    fit_until(5, monkeypatch, Fitting(muon_beside_adamw), DATA, out=tmp_path / "broken", **given)
    assert_same_run(tl.fit(Fitting(muon_beside_adamw), DATA, out=tmp_path / "broken", **given), unbroken)


SCHEDULERS = {
    "one cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.05, total_steps=12),
    "warm-up from 0": lambda optimizer: schedulers.LambdaLR(optimizer, lambda n: min(1, n / 4)),
    "milestones": lambda optimizer: schedulers.MultiStepLR(optimizer, [3, 8]),
    "restarts": lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 3, 2),
    "cyclic": lambda optimizer: schedulers.CyclicLR(optimizer, 0.001, 0.02, 3, mode="triangular2"),
    "sequence": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1, 1, 7), schedulers.CosineAnnealingLR(optimizer, 5)], [7]
    ),
    "transformers": lambda optimizer: pytest.importorskip("transformers").get_scheduler("cosine", optimizer, 3, 12),
}


def scheduled(make):
    return lambda recipe, lr: tl.Phase(optimizer := AdamW(recipe.parameters(), lr), scheduler=make(optimizer))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_a_plain_loops_rates_and_weights_across_a_resume(tmp_path, monkeypatch, name):
    phase = (build := scheduled(SCHEDULERS[name]))(plain := Fitting(None), 0.02)
    rates = plain_loop(plain, [phase.optimizer], phase.scheduler)
    fit_until(5, monkeypatch, Fitting(build), DATA, out=tmp_path, **SETTINGS)
    run = tl.fit(Fitting(build), DATA, out=tmp_path, **SETTINGS)
    assert run.history["train/lr"].tolist() == rates
    torch.testing.assert_close(run.weights(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_runs_own_factor_multiplies_a_schedulers_rate_without_compounding(tmp_path):
    build = scheduled(lambda optimizer: schedulers.ExponentialLR(optimizer, 0.5))
    run = tl.fit(Fitting(build), DATA, out=tmp_path, steps=4, lr=1, warmup=2)
    assert run.history["train/lr"].tolist() == [0.5, 0.5, 0.25, 0.125]


def decay(optimizer):
    steps = tl.progress().steps
    return schedulers.LambdaLR(optimizer, lambda n: 1 - n / steps)


TO_THE_END = {
    "one cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.05, total_steps=tl.progress().steps),
    "a function": decay,
    "a function in a sequence": lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1, 1, 3), decay(optimizer)], [3]
    ),
}


@pytest.mark.parametrize("name", TO_THE_END)
def test_a_longer_run_gets_the_longer_schedule_that_its_recipe_builds(tmp_path, name):
    build = scheduled(TO_THE_END[name])
    tl.fit(Fitting(build), DATA, out=tmp_path / "extended", **SETTINGS)
    runs = [tl.fit(Fitting(build), DATA, out=tmp_path / name, **SETTINGS | {"steps": 20}) for name in ("extended", "b")]
    assert runs[0].history["train/lr"].loc[13:].tolist() == runs[1].history["train/lr"].loc[13:].tolist()


def sgd(recipe):
    return SGD(recipe.parameters(), 0.1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda recipe, lr: [sgd(recipe), sgd(recipe)], "is in two optimisers"),
        (lambda recipe, lr: ([one := sgd(recipe)], [schedulers.StepLR(one, 1)]), r"tl.Phase\(optimizer, scheduler="),
        (lambda recipe, lr: tl.Phase(sgd(recipe), scheduler=schedulers.StepLR(sgd(recipe), 1)), "another optimiser"),
        (scheduled(schedulers.ReduceLROnPlateau), "tl.Plateau"),
        (lambda recipe, lr: tl.Phase(one := sgd(recipe), schedulers.StepLR(one, 1)), "given as scheduler="),
        (lambda recipe, lr: [], "Return an optimiser"),
    ],
)
def test_what_could_not_work_is_refused(tmp_path, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tl.fit(Fitting(build), DATA, out=tmp_path, steps=2)


def test_a_scheduler_that_is_built_and_dropped_never_passes_in_silence(tmp_path):
    def dropping(scheduler, **options):
        return Fitting(lambda recipe, lr: scheduler(sgd(recipe), **options).optimizer)

    with pytest.raises(ValueError, match="its first rate would hold"):
        tl.fit(dropping(schedulers.LinearLR), DATA, out=tmp_path / "warmup", steps=2)
    with pytest.warns(UserWarning, match="neither steps nor saves it"):
        tl.fit(dropping(schedulers.CosineAnnealingLR, T_max=2), DATA, out=tmp_path / "cosine", steps=2)
