"""`tl.check`, with one recipe for each mistake that it looks for."""

import threading

import pytest
import torch
from torch import nn
from toys import assert_identical

import trainlab as tl
from trainlab.engine.session import check as checking

DATA = torch.randn(40, 8, generator=torch.Generator().manual_seed(0))


class Sound(tl.Recipe):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 8))
        nn.init.zeros_(self.net[3].weight)

    def loss(self, batch):
        return (self.net(batch + 0.1 * torch.randn_like(batch)) - batch).square().mean()


def faulty(loss=None, **attributes):
    recipe = type("Faulty", (Sound,), {"loss": loss or Sound.loss})()
    for name, value in attributes.items():
        setattr(recipe, name, value)
    return recipe


def counting(self, batch):
    self.calls += 1
    return Sound.loss(self, batch) * (1 + 1 / self.calls)


def counting_for_later(self, batch):
    self.calls += 1
    return Sound.loss(self, batch) * (1 + (self.calls > 10**6))


FAULTS = {
    "late counter": (lambda: faulty(counting_for_later, calls=0), "restoring", "self.calls"),
    "nan": (lambda: faulty(lambda self, x: self.net(x.log()).mean()), "loss", "not finite (nan)"),
    "no scalar": (lambda: faulty(lambda self, x: self.net(x).square()), "loss", "Return a scalar"),
    "detached": (lambda: faulty(lambda self, x: Sound.loss(self, x).detach()), "loss", "does not depend"),
    "unused": (lambda: faulty(spare=nn.Linear(2, 2)), "gradients", "spare.weight, spare.bias"),
    "in a list": (lambda: faulty(layers=[nn.Linear(2, 2)]), "gradients", "nn.ModuleList"),
    "in place": (lambda: faulty(lambda self, x: Sound.loss(self, x.mul_(2))), "batch", "in place"),
    "blind": (lambda: faulty(lambda self, x: (self.net(x).mean(0) - x).square().mean()), "overfitting", "one batch"),
    "counter": (lambda: faulty(counting, calls=0), "restoring", "get_extra_state"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name, monkeypatch, capsys):
    monkeypatch.setattr(checking, "_sending", lambda *_: lambda: "left to the tests below")
    make, check, said = FAULTS[name]
    findings = tl.check(make(), DATA)
    assert not findings and said in findings.problems[check] and said in capsys.readouterr().out
    assert len(findings.problems) == 1 or name == "blind"


def test_a_sound_recipe_passes_and_is_left_alone():
    recipe = Sound()
    state = torch.get_rng_state()
    findings = tl.check(recipe, DATA)
    assert findings and len(findings.notes) == 6 and torch.equal(torch.get_rng_state(), state)
    assert_identical(dict(recipe.state_dict()), dict(Sound().state_dict()))


class Unopenable:
    def __reduce__(self):
        return int, ("not a number",)

    def __deepcopy__(self, _):
        return self


@pytest.mark.parametrize("thing, said", [(threading.Lock(), "recipe.held"), (Unopenable(), "not a number")])
def test_what_cannot_reach_a_worker_is_named(thing, said):
    recipe = faulty(held=thing)
    assert said in tl.check(recipe, DATA).problems["sending"]
    assert_identical(dict(recipe.state_dict()), dict(Sound().state_dict()))
