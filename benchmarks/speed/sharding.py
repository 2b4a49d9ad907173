"""The memory of two CPU ranks that train 100 million parameters, with and without `shard=True`."""

import os
import tempfile
from pathlib import Path

import torch
from timing import quiet, show
from torch import nn

import trainlab as tl


class Stack(tl.Recipe):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(24))

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            batch = batch + block(batch).tanh()
        return batch.square().mean()


class Peak(tl.Callback):
    """Leaves each rank's greatest resident memory, in bytes, in a file."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def on_end(self, training: tl.Training) -> None:
        lines = Path(f"/proc/{os.getpid()}/status").read_text().splitlines()
        peak = 1024 * int(next(line for line in lines if "VmHWM" in line).split()[1])
        Path(self.folder, f"{training.rank}.peak").write_text(str(peak))


def peaks(width: int, shard: bool) -> list[int]:
    """By rank, over a run and its resume, which both validate and save."""
    data, found = torch.randn(16, width), [0, 0]
    with tempfile.TemporaryDirectory() as folder, quiet():
        for steps in (4, 6):
            given = dict(steps=steps, batch_size=8, save_every=2, valid_every=2, keep=0, callbacks=[Peak(folder)])
            tl.fit(Stack(width), data, data, out=Path(folder, "run"), processes=2, shard=shard, **given)
            found = [max(peak, int(Path(folder, f"{rank}.peak").read_text())) for rank, peak in enumerate(found)]
    return found


def sharded_memory() -> None:
    idle, plain, sharded = peaks(4, shard=False), peaks(2048, shard=False), peaks(2048, shard=True)
    for rank in range(2):
        above = ([(found[rank] - idle[rank]) / 1e9] for found in (sharded, plain))
        show(f"peak memory of rank {rank} above an idle one's, sharded / not", *above, "≤ 0.65", "GB")
