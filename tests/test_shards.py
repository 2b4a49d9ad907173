"""Tar shards on the real loop, and against the webdataset library."""

import tracemalloc

import pytest
import torch
import webdataset

import trainlab as tl


class Recorder(tl.Recipe):
    """Remembers the numbers in each step's batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(6, 4, dtype=torch.int64))

    def loss(self, batch):
        return tl.Loss((self.weight - batch).square().mean(), notes=batch)

    def after_step(self, notes):
        self.seen[tl.progress().step - 1] = torch.cat(notes)

    def collect(self, batch):
        return batch

    def summarize(self, collected):
        return {"in_order": torch.cat(collected).tolist() == list(range(7))}


def number(sample):
    return int(sample["n.txt"])


def shards(folder, numbers, size):
    with tl.ShardWriter(folder, size=size) as writer:
        for n in numbers:
            writer.write("sample", {"n.txt": str(n).encode()})
    return tl.Shards(sorted(folder.iterdir()), number)


def test_unequal_shards_and_a_lone_one_resume_on_another_process_count(tmp_path):
    unequal, lone = shards(tmp_path / "a", range(7), 6), shards(tmp_path / "b", range(100, 103), 600)
    settings = dict(train=tl.Mix([unequal, lone], [3, 1]), valid=unequal, batch_size=4, micro_batch=2)
    whole = tl.fit(Recorder(), out=tmp_path / "whole", steps=6, **settings).weights()["seen"]
    assert (whole >= 100).sum(dim=1).tolist() == [1] * 6 and sorted(whole[:3][whole[:3] >= 100]) == [100, 101, 102]

    tl.fit(Recorder(), out=tmp_path / "resumed", steps=2, **settings)
    run = tl.fit(Recorder(), out=tmp_path / "resumed", steps=6, processes=2, workers=1, **settings)
    assert torch.equal(run.weights()["seen"], whole) and run.history.loc[6, "valid/in_order"] == 1
    with pytest.raises(ValueError, match="order of train"):
        tl.fit(Recorder(), out=tmp_path / "resumed", steps=6, **settings | {"train": tl.Mix([unequal, lone])})


def test_the_webdataset_library_and_ours_read_each_other(tmp_path):
    samples = [{"__key__": f"folder/é{n}" + "x" * 120, "in.png": bytes([n]), "type": b"t2i"} for n in range(5)]
    with webdataset.ShardWriter(str(tmp_path / "theirs-%02d.tar"), maxcount=2, verbose=0) as writer:
        for sample in samples:
            writer.write(sample)
    assert [
        {key: read[key] for key in samples[0]} for read in tl.Shards(f"{tmp_path}/theirs-{{00..02}}.tar")
    ] == samples

    ours = shards(tmp_path / "ours", range(5), 2)
    assert [number(sample) for sample in webdataset.WebDataset([*map(str, ours.files)], shardshuffle=False)] == [
        *range(5)
    ]


def test_memory_does_not_grow_with_the_shards(tmp_path):
    with tl.ShardWriter(tmp_path, size=10_000) as writer:
        for _ in range(2000):
            writer.write("sample", {"bin": bytes(10_000)})
    tracemalloc.start()
    total = sum(len(sample["bin"]) for sample in tl.Shards(tmp_path / "shard-000000.tar"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 20_000_000 and peak < 500_000
