"""A user's programs, whose runs in tests/format-3 hold between them what a run directory gained in release 0.2.0.

Each function of `PROGRAMS` trains into the folder `run`. Its first call ends early, and its second goes on from there.
A resume compares this code with the stored run's, so add to this file and never edit what is in it.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from torch.utils.data import DataLoader, IterableDataset, Sampler

import trainlab as tl
from trainlab.blocks.muon import Muon
from trainlab.recipes.text.commands import experiment
from trainlab.recipes.text.recipe import TextModel

POINTS = torch.arange(48.0).view(24, 2).sin()


def with_fixed_weights(model):
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) ** 2 + number).cos().view_as(parameter) / 2
    return model


def network(width=4):
    return with_fixed_weights(nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2)))


def denoising(model, x):
    return (model(x + 0.1 * torch.randn_like(x)) - x).square().mean()


class Pause(tl.Callback):
    def before_step(self, training):
        if training.step == 4:
            tl.Run("run").stop(wait=False)


class Counter:
    """An object that has a `state_dict` and is no module."""

    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Student(tl.Recipe):
    """It has a frozen layer, a teacher that moves, a `Counter`, and two optimisers with a scheduler each."""

    headline_metrics = ("gap",)

    def __init__(self):
        super().__init__()
        self.first, self.dropout = nn.Linear(2, 2).requires_grad_(False), nn.Dropout(0.5)
        self.net, self.teacher, self.updates = network(), network(), Counter()
        with_fixed_weights(self)

    def frozen_modules(self):
        return [self.teacher]

    def loss(self, x):
        gap = (self.net(x) - self.teacher(x)).square().mean()
        error = denoising(self.net, self.dropout(self.first(x)))
        return tl.Loss(error + gap / (1 + self.updates.count), logs={"gap": gap})

    @torch.no_grad()
    def after_step(self, notes):
        self.updates.count += 1
        for follower, leader in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            follower.lerp_(leader, 0.2)

    def optimizers(self, lr):
        muon = Muon(self.net.parameters(), lr, [self.net[0].weight])
        adam = torch.optim.AdamW(self.first.parameters(), lr)
        return tl.Phase([muon, adam], scheduler=[ExponentialLR(muon, 0.9), OneCycleLR(adam, lr, total_steps=10)])

    def previews(self, x):
        figure = Figure(figsize=(0.5, 0.5))
        figure.add_subplot().axis("off")
        return {
            "picture": tl.Image(x.tanh()),
            "histogram": tl.Histogram(x, bins=4, caption="of the points"),
            "table": pd.DataFrame({"word": ["one", "two"], "number": [1, 2.5]}),
            "figure": figure,
            "text": tl.Text([[("blue", "blue"), (" and plain", "")]]),
            "sound": tl.Audio(np.sin(np.arange(80)) / 2, 8000),
        }


class Coach(tl.Callback):
    """It changes what a callback can change, and remembers something of its own."""

    def __init__(self):
        self.total = torch.zeros(())

    def after_step(self, training):
        self.total = self.total + training.step
        training.log({"train/total": self.total})
        if training.step == 2:
            training.recipe.first.requires_grad_(True)
            training.recipe.dropout.eval()
            training.set(lr=0.04)
            training.save()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class TenAtRandom(Sampler):
    """A checkpoint holds a position only for a sampler that is not PyTorch's own."""

    def __iter__(self):
        return iter(torch.randperm(len(POINTS))[:10].tolist())

    def __len__(self):
        return 10


def coached():
    """A `DataLoader`, named validation sets and callbacks. No validation after the first is a new best."""
    loader = DataLoader(POINTS, batch_size=4, sampler=TenAtRandom())
    callbacks = [Pause(), Coach(), tl.Plateau(patience=2, min_delta=99), tl.EarlyStopping(patience=3, min_delta=99)]
    settings = dict(steps=10, lr=0.05, schedule="hold", clip=1.0, preview_ema=0.5, ema_snapshots=2, keep=0)
    settings |= dict(valid_every=2, sample_every=2, save_every=4, callbacks=callbacks)
    return tl.fit(Student(), loader, {"near": POINTS, "far": 3 * POINTS}, out="run", **settings)


class Cursor(IterableDataset):
    """A stream that knows where it is."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < len(POINTS):
            self.place += 1
            yield POINTS[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ScheduleFree(tl.Recipe):
    def __init__(self):
        super().__init__()
        self.net = network()

    def loss(self, x):
        return denoising(self.net, x)

    def optimizers(self, lr):
        from schedulefree import AdamWScheduleFree

        return AdamWScheduleFree(self.parameters(), lr)


def streamed():
    """A stream with a state, and an optimiser that trains other weights than it keeps. It extends a finished run."""
    settings = dict(out="run", batch_size=4, lr=0.05, keep=0, callbacks=[Pause()])
    if not Path("run").exists():
        tl.fit(ScheduleFree(), Cursor(), POINTS, steps=2, **settings)
    return tl.fit(ScheduleFree(), Cursor(), POINTS, steps=8, **settings)


def scaling_error(model, x):
    return (model.weight.float() * x - 2 * x).square().mean()


def half_precision():
    """A plain module in bfloat16, whose master weights the checkpoint holds. Its time limit ends the first call."""
    model, limit = with_fixed_weights(nn.Linear(2, 1, bias=False)).bfloat16(), None if Path("run").exists() else 1e-9
    return tl.fit(model, POINTS, loss=scaling_error, out="run", steps=6, batch_size=4, lr=0.003, time_limit=limit)


def of_width(width):
    return tl.Experiment(network(width), POINTS, POINTS, dict(loss=denoising, batch_size=4))


def forked():
    """A fork of a grid's run, which a callback had ended."""
    callbacks = [tl.EarlyStopping(patience=1, min_delta=99)]
    (parent,) = tl.grid(of_width, {"width": [3]}, out="grid", steps=8, valid_every=1, keep=0, callbacks=callbacks)
    return parent.fork("run", lr=0.02, callbacks=[Pause()])


class WithZLoss(TextModel):
    def loss_terms(self, batch, prediction):
        return super().loss_terms(batch, prediction) | {"z": prediction.logits.logsumexp(dim=1).square().sum() / 100}


def imported():
    """A subclass of a built-in recipe that starts from an import, which `pinning.py` puts into the folder `export`."""
    preset = tl.Run("run").preset if Path("run").exists() else "demo"
    setup = experiment("ids.txt", preset, init_from="export", recipe=WithZLoss, sample_steps=2)
    return setup.fit(out="run", steps=6, batch_size=4, warmup=0, keep=0, callbacks=[Pause()])


PROGRAMS = {program.__name__: program for program in (coached, streamed, half_precision, forked, imported)}


def own_loop(points, rate):
    """For `tl.launch`."""
    for step in (1, 2, 3):
        tl.log({"train/loss": rate / step}, step=step)
    tl.log({"points": tl.Table({"x": points[:, 0].tolist()})}, step=3)
    return {"points": points, "notes": ("done", [1, 2.5])}
