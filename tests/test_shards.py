"""Tar shards on the real loop, and against the webdataset library."""

import io
import random
import tarfile
import tracemalloc
from pathlib import Path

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


def pack(path, names):
    """A tar file of members in this order, each of which holds its own name."""
    with tarfile.open(path, "w") as tar:
        for name in names.split():
            (member := tarfile.TarInfo(name)).size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return path


def contents(shards):
    return [sorted(value.decode() for part, value in sample.items() if part[0] != "_") for sample in shards]


def test_members_in_any_order_give_whole_samples(tmp_path):
    names = [f"./d/{n}.{part}" for n in range(6) for part in ("in.png", "out.png", "txt")]
    files, expected = [], []
    for seed in range(4):
        random.Random(seed).shuffle(names)
        files.append(pack(tmp_path / f"{seed}.tar", " ".join(names)))
        keys = dict.fromkeys(name[:5] for name in names)
        expected += [sorted(name for name in names if name.startswith(key)) for key in keys]
    shards = tl.Shards(files, require=lambda parts: None if len(parts) == 3 else "a half")
    assert contents(shards) == expected and shards[-1] == shards[23]


def test_a_key_that_recurs_is_two_whole_samples_or_is_refused(tmp_path):
    joined = tl.Shards(pack(tmp_path / "a.tar", "0.txt 0.cls 1.txt 1.cls 0.cls 0.txt"))
    assert [sample["__key__"] for sample in joined] == ["0", "1", "0"]
    for names in ("0.txt 0.cls 1.txt 1.cls 0.txt", "0.txt 1.txt 0.txt 1.cls 0.cls"):
        with pytest.raises(ValueError, match="sample 0.*tar --sort=name"):
            tl.Shards(pack(tmp_path / "b.tar", names))
        assert contents(tl.Shards(tmp_path / "b.tar", strict=False)) == [["1.cls", "1.txt"]]


def test_a_cut_or_a_link_leaves_no_half_sample(tmp_path):
    file = pack(tmp_path / "a.tar", "0.txt 1.txt 2.txt 0.cls 1.cls 2.cls")
    file.write_bytes(file.read_bytes()[: 4 * 1024])
    cut = tl.Shards(file, strict=False)
    assert len(cut) == 0 and "truncated" in cut.problems[0]["reason"]

    with tarfile.open(pack(file, "0.txt 0.cls 1.txt"), "a") as tar:
        link = tarfile.TarInfo("1.cls")
        link.type, link.linkname = tarfile.LNKTYPE, "0.cls"
        tar.addfile(link)
    with pytest.raises(ValueError, match="sample 1.*--hard-dereference"):
        tl.Shards(file)


def test_notes_about_the_shard_are_no_samples(tmp_path):
    names = "__meta__.json 0.txt __meta__/a.json 0.cls ./__index__/b.txt d/__meta__.json __meta__ a__b__.txt"
    assert contents(tl.Shards(pack(tmp_path / "a.tar", names))) == [["0.cls", "0.txt"], ["a__b__.txt"]]


@pytest.mark.parametrize("start", ["http://", "https://", "s3://", "gs://", "hf://", "pipe:cat "])
def test_a_url_points_to_streams(start):
    url = start + "host.invalid/p-{0..1}.tar"
    for given in (url, [url], Path(url)):
        with pytest.raises(ValueError, match="Streams"):
            tl.Shards(given)


@pytest.mark.parametrize(
    "content, reason",
    [(b"PAR1" * 300, "Parquet"), (b"PK\3\4" * 300, "zip"), (b"words\n" * 300, "not a tar file"), (b"", "empty")],
)
def test_another_kind_of_file_is_not_called_damaged(tmp_path, content, reason):
    (tmp_path / "a.tar").write_bytes(content)
    (problem,) = tl.Shards(tmp_path / "a.tar", strict=False).problems
    assert reason in problem["reason"] and "damaged" not in problem["reason"]
