"""Small recipes with traits drawn at random, and a plain loop for them. Under a launcher: traits.py FOLDER COUNT."""

import copy
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainlab as tl
from trainlab.engine.contract.recipe import Progress, at
from trainlab.engine.data.order import step_indices

STEPS, BATCH, LR, EMA = 8, 8, 0.02, 0.5
POINTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
IS_TRAINED = {
    "always": lambda step: True,
    "thawed": lambda step: step >= 3,
    "frozen late": lambda step: step < 6,
    "for a while": lambda step: 2 <= step <= 3 or step == 7,
}


@dataclass
class Traits:
    freezing: str
    buffer: str
    optimizer: str
    is_tied: bool
    is_sparse: bool
    is_reentrant: bool
    dtype: torch.dtype
    micro_batch: int
    clip: float | None
    stop: int

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        return cls(
            pick(list(IS_TRAINED)),
            pick(["none", "growing", "late", "statistics", "extra state"]),
            pick(["AdamW", "momentum", "schedule-free", "counting", "own scheduler"]),
            *(pick([False, True]) for _ in range(3)),
            pick([torch.float32, torch.float64, torch.bfloat16]),
            pick([2, 3, 4]),
            pick([None, 0.05]),
            pick(range(1, STEPS)),
        )

    def settings(self):
        return dict(steps=STEPS, batch_size=BATCH, micro_batch=self.micro_batch, lr=LR, clip=self.clip, ema=EMA)


class Counting(torch.optim.SGD):
    """Its steps shrink with a count that is in no `state_dict`."""

    count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= self.count
        super().step()


class Drawn(tl.Recipe):
    def __init__(self, traits):
        super().__init__()
        torch.manual_seed(0)
        self.traits, self.calls = traits, 0
        self.first, self.middle, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.table = nn.Embedding(6, 4, sparse=traits.is_sparse and traits.optimizer in ("AdamW", "counting"))
        self.norm = nn.BatchNorm1d(4).eval().requires_grad_(False)
        if traits.is_tied:
            self.last.weight = self.middle.weight
        self.first.requires_grad_(IS_TRAINED[traits.freezing](0))
        self.register_buffer("memory", torch.zeros(0, 4) if traits.buffer == "growing" else None)
        self.to(traits.dtype)

    def loss(self, x):
        traits, x = self.traits, x.to(self.traits.dtype)
        self.first.requires_grad_(IS_TRAINED[traits.freezing](tl.progress().step))
        self.calls += not self.training  # which no training may notice
        hidden = self.first(self.norm(x + 1) if traits.buffer == "statistics" else x)
        hidden = hidden + self.table((x[:, 0].abs() * 2).long().clamp(max=5))
        hidden = checkpoint(self.middle, hidden, use_reentrant=True) if traits.is_reentrant else self.middle(hidden)
        target = x + (0.1 * self.calls if traits.buffer == "extra state" else 0)
        if self.memory is not None:
            target = target + self.memory.sum(0) / 10
        return tl.Loss((self.last(hidden.tanh()) - target).float().square().mean(), notes=x[0])

    def after_step(self, notes):
        self.calls += 1
        if self.traits.buffer == "growing":
            self.memory = torch.cat([self.memory, torch.stack(notes)])[-9:]
        elif self.traits.buffer == "late" and tl.progress().step == 4:
            self.memory = torch.stack(notes)
        if self.traits.optimizer == "own scheduler":
            self.scheduler.step()

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls

    def optimizers(self, lr):
        kinds = {"momentum": torch.optim.SGD, "schedule-free": AdamWScheduleFree, "counting": Counting}
        options = {"momentum": 0.9} if self.traits.optimizer == "momentum" else {}
        optimizer = kinds.get(self.traits.optimizer, torch.optim.AdamW)(self.parameters(), lr, **options)
        if self.traits.optimizer == "own scheduler":
            self.scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
        return optimizer


def plain_loop(traits):
    """The weights and the average of the parameters. The optimiser works on a copy that is at least float32."""
    model = Drawn(traits)
    master = copy.deepcopy(model).to(torch.promote_types(traits.dtype, torch.float32))
    optimizer, average = master.optimizers(LR), copy.deepcopy(master)
    model.scheduler = getattr(master, "scheduler", None)
    getattr(optimizer, "train", lambda: None)()
    for step in range(1, STEPS + 1):
        notes = []
        with at(Progress(step, STEPS, 0, BATCH)):
            for microbatch in POINTS[step_indices(0, step, BATCH, len(POINTS))].split(traits.micro_batch):
                loss = model.loss(microbatch)
                (loss.value * (len(microbatch) / BATCH)).backward()
                notes.append(loss.notes)
                for ours, theirs in zip(master.parameters(), model.parameters(), strict=True):
                    if theirs.grad is not None:
                        gradient, theirs.grad = theirs.grad.to_dense().to(ours.dtype), None
                        ours.grad = gradient if ours.grad is None else ours.grad + gradient
            if traits.clip:
                nn.utils.clip_grad_norm_(master.parameters(), traits.clip)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for ours, theirs, mean in zip(*(one.parameters() for one in (master, model, average)), strict=True):
                    theirs.copy_(ours)
                    mean.lerp_(ours, 1 - EMA)
                model.after_step(notes)
    getattr(optimizer, "eval", lambda: None)()
    averages = dict(average.named_parameters())
    return model.state_dict() | dict(master.named_parameters(remove_duplicate=False)), averages


def fit(traits, out, **more):
    return tl.fit(Drawn(traits), POINTS, POINTS[:5], out=out, valid_every=3, **traits.settings(), **more)


if __name__ == "__main__":
    for seed in range(int(sys.argv[2])):
        fit(Traits.draw(seed), Path(sys.argv[1], str(seed)))
