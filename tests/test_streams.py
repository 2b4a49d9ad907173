"""Streams of the libraries that people use: what each rank and worker sees, and how a resume goes on."""

import json
import random
import tracemalloc
import warnings
from collections import Counter
from itertools import count

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset as wds
from test_loaders import Recorder, StopAt
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import trainlab as tl
from trainlab.engine.contract.settings import Settings
from trainlab.engine.data import stream_readers, streams
from trainlab.engine.data.sources import as_source
from trainlab.engine.data.stream_feeds import StreamFeed
from trainlab.engine.launch.calls import call_on_ranks
from trainlab.engine.session.fit import trial_job
from trainlab.engine.train import validation

SIZES = [29, 2, 9, 8]  # of the files
ALL = list(range(sum(SIZES)))
FILES = [part.tolist() for part in np.split(ALL, np.cumsum(SIZES)[:-1])]


class Numbers(Recorder):
    def collate(self, items):
        return torch.tensor([item["n"] if isinstance(item, dict) else item for item in items])


def shuffled():
    yield from random.sample(ALL, len(ALL))


def unseeded():
    yield from random.SystemRandom().sample(ALL, len(ALL))


class Naive(IterableDataset):
    """Knows nothing of ranks, and keeps a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.generator.permutation(ALL).tolist())


class Divided(IterableDataset):
    """Takes its own files, by rank and by worker. With two of each, one reader has just two examples."""

    def __iter__(self):
        files = FILES[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else FILES
        if worker := get_worker_info():
            files = files[worker.id :: worker.num_workers]
        return (number for file in files for number in random.sample(file, len(file)))


class Strided(IterableDataset):
    """Shuffles with the global generator, and then takes every n-th example."""

    def __iter__(self):
        numbers = torch.randperm(48).tolist()
        yield from numbers[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else numbers


class Stateful(IterableDataset):
    """Stays at its end. With `lags`, it notes an example only when the next is asked for."""

    def __init__(self, lags=False, length=48):
        self.position, self.lags, self.length, self.read = np.int64(0), lags, length, []

    def __iter__(self):
        for number in range(self.position, self.length):
            self.read.append(number)
            self.position = np.int64(number + (not self.lags))
            yield number
        self.position = self.length

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Functions that build each kind of stream afresh, with the numbers from 0 to 47."""
    folder = tmp_path_factory.mktemp("streams")
    for number, file in enumerate(FILES):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in file))
        with wds.TarWriter(str(folder / f"{number}.tar")) as tar:
            for n in file:
                tar.write({"__key__": f"{n:03}", "cls": n})

    def hub():
        files = [str(folder / f"{number}.jsonl") for number in range(4)]
        return datasets.load_dataset("json", data_files=files, split="train", streaming=True, cache_dir=folder)

    def web(**options):
        return wds.WebDataset(f"{folder}/{{0..3}}.tar", **options).decode().map(lambda sample: sample["cls"])

    return {
        "function": lambda: shuffled,
        "naive": Naive,
        "divided": Divided,
        "stateful": Stateful,
        "lagging state": lambda: Stateful(lags=True),
        "hub": hub,
        "shuffled hub": lambda: hub().shuffle(seed=1, buffer_size=10),
        "webdataset": lambda: web(shardshuffle=4, detshuffle=True, seed=1, nodesplitter=wds.split_by_node),
        "unseeded": lambda: unseeded,
        "unseeded webdataset": lambda: web(shardshuffle=4).shuffle(20),
    }


REPEATABLE = ["function", "naive", "divided", "stateful", "lagging state", "hub", "shuffled hub", "webdataset"]


def first_two_epochs(batches):
    seen = [number for batch in batches for number in batch]
    return [sorted(seen[:48]), sorted(seen[48:96])]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", REPEATABLE)
def test_each_example_comes_once_an_epoch_and_a_resume_is_exact(kinds, kind, workers, tmp_path):
    def fit(out, **more):
        tl.fit(recipe := Numbers(), kinds[kind](), out=tmp_path / out, steps=26, batch_size=5, **more)
        return recipe.seen

    with warnings.catch_warnings(action="error", category=UserWarning):
        unbroken = fit("unbroken", workers=workers)
        pieces = [fit("broken", workers=workers, callbacks=[StopAt(step, tmp_path / "broken")]) for step in (3, 14)]
        pieces.append(fit("broken", workers=2 - workers))
    assert first_two_epochs(unbroken) == [ALL, ALL]
    assert sum(pieces, []) == unbroken
    assert workers or {len(batch) for batch in unbroken} == {5}


def test_two_ranks_share_every_kind_of_stream(kinds, tmp_path):
    """One launch reads them all, since a launch takes far longer than the reading."""
    builders = kinds | {"skipping hub": lambda: kinds["hub"]().skip(5), "strided": Strided}
    cases = [(kind, 0) for kind in builders] + [(kind, 2) for kind in ("naive", "divided", "hub", "webdataset")]
    settings = trial_job(Numbers(), ALL, steps=99, batch_size=6, processes=2).settings

    def read(group):
        found = {}
        for kind, workers in cases:
            build = builders[kind]
            said, chosen = [], Settings(**vars(settings) | {"workers": workers})

            def steps(count, saved=None, build=build, chosen=chosen, said=said):
                feed = StreamFeed(as_source("train", build(), 0), Numbers(), chosen, group, said.append, saved=saved)
                own = ([n for one in next(feed).microbatches for n in one.data.tolist()] for _ in range(count))
                batches, position = [sum(group.gather(numbers), []) for numbers in own], feed.position()
                feed.close()
                return batches, position

            (unbroken, _), (_, position) = steps(24), steps(11)
            found[kind, workers] = (unbroken, steps(13, position)[0], said, position["layout"]["ranks"])
        return found

    for (kind, _), (unbroken, resumed, said, ranks_that_read) in call_on_ranks(read, 2).items():
        is_divided = kind in ("divided", "strided", "hub", "shuffled hub") or "webdataset" in kind
        assert ranks_that_read == (2 if is_divided else 1), kind
        if kind == "skipping hub":
            assert sorted(sum(unbroken, [])[:43]) == ALL[5:]
            continue
        assert first_two_epochs(unbroken) == [ALL, ALL], kind
        assert (resumed == unbroken[11:], len(said)) == ((False, 1) if "unseeded" in kind else (True, 0)), kind


def test_a_rank_that_runs_dry_does_not_hang_training(kinds, tmp_path):
    """The mean of an epoch's numbers is 23.5, whichever rank reads them. A resume on one process says what differs."""

    class Mean(Numbers):
        def loss(self, batch):
            return tl.Loss(
                super().loss(batch), logs={"sum": tl.Loss(batch.sum() / len(batch)), "size": tl.progress().batch_size}
            )

    settings = dict(out=tmp_path, batch_size=6, log_every=1, precision="fp16", lr=1e-4)
    run = tl.fit(Mean(), kinds["hub"](), kinds["webdataset"](), steps=12, processes=2, **settings)
    first_epoch = run.history[run.history["train/size"].cumsum() <= 48]
    assert (first_epoch["train/sum"] * first_epoch["train/size"]).sum() == pytest.approx(sum(ALL))
    assert run.latest["valid/sum"] == pytest.approx(23.5)
    with pytest.warns(UserWarning, match="read by 2 process.*new epoch"):
        assert tl.fit(Mean(), kinds["hub"](), kinds["webdataset"](), steps=14, **settings).step == 14


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_loader_over_a_stream_gives_its_own_batches(drop_last, tmp_path):
    class InOrder(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return iter(sum(FILES[worker.id :: worker.num_workers] if worker else FILES, []))

    loader = DataLoader(InOrder(), 5, num_workers=2, drop_last=drop_last, collate_fn=lambda items: -torch.tensor(items))
    expected = [batch.tolist() for batch in loader] * 2
    tl.fit(recipe := Recorder(), loader, out=tmp_path, steps=len(expected))
    assert recipe.seen == expected


def test_ready_made_batches_of_webdataset(kinds, tmp_path):
    def batched():
        return kinds["webdataset"]().map(lambda n: (n,)).batched(6).map(lambda batch: torch.as_tensor(batch[0]))

    loaders = [batched(), wds.WebLoader(batched(), batch_size=None, num_workers=2)]
    loaders.append(wds.WebLoader(batched(), batch_size=None, num_workers=2).map(lambda batch: batch))
    for number, data in enumerate(loaders):
        tl.fit(recipe := Recorder(), data, out=tmp_path / str(number), steps=20)
        assert first_two_epochs(recipe.seen) == [ALL, ALL] and max(map(len, recipe.seen)) == 6


def test_a_stream_with_a_state_is_not_read_again(tmp_path):
    arguments = dict(out=tmp_path, batch_size=10)
    tl.fit(Numbers(), stream := Stateful(length=10**9), steps=30, **arguments)
    stream.read.clear()
    tl.fit(recipe := Numbers(), stream, steps=32, **arguments)  # the same object, as in a notebook
    assert recipe.seen[0] == list(range(300, 310)) and min(stream.read) == 300


@pytest.mark.parametrize("kind", ["unseeded", "unseeded webdataset", "shuffled hub"])
def test_a_resume_that_is_not_exact_says_so_once(kinds, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stream_readers, "QUICK_TO_READ", 10)  # as if the run had gone far
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
        for steps in (3, 9):
            run = tl.fit(Numbers(), kinds[kind](), out=tmp_path, steps=steps, batch_size=4)
    said = [str(one.message) for one in said if one.category is UserWarning]
    assert run.step == 9 and len(said) == 1 and "not exact" in said[0]
    assert ("shuffle buffer" if kind == "shuffled hub" else "other examples each time") in said[0]


def test_other_data_in_a_stream_is_noticed(tmp_path):
    tl.fit(Numbers(), lambda: count(), out=tmp_path, steps=2)
    with pytest.warns(UserWarning, match="data in train is not what"):
        tl.fit(Numbers(), lambda: count(5), out=tmp_path, steps=3)


def test_a_stream_that_fails_keeps_its_last_checkpoint(tmp_path):
    def broken():
        yield from range(20)
        raise OSError("the connection dropped")

    with pytest.raises(OSError, match="dropped"):
        tl.fit(Numbers(), broken, out=tmp_path, steps=9, batch_size=10, save_every=2)
    assert tl.Run(tmp_path).checkpoints == [2]


@pytest.mark.parametrize("kind", ["naive", "shuffled hub"])
def test_running_out_of_memory_loses_no_example(kinds, kind, tmp_path):
    class Cramped(Numbers):
        def loss(self, batch):
            if len(batch) > 4 and tl.progress().step >= 3:
                raise torch.OutOfMemoryError
            return super().loss(batch)

    with pytest.warns(UserWarning, match="ran out of memory"):
        tl.fit(recipe := Cramped(), kinds[kind](), out=tmp_path, steps=12, batch_size=8, micro_batch="auto")
    assert first_two_epochs(recipe.seen) == [ALL, ALL] and Counter(map(len, recipe.seen)) == {8: 2, 4: 20}


def test_memory_does_not_grow_with_the_stream(tmp_path):
    class Measure(tl.Callback):
        def after_step(self, training):
            used[training.step] = tracemalloc.get_traced_memory()[0]

    def endless():
        while True:
            yield np.ones(25_000, np.float32)

    used = {}
    tracemalloc.start()
    try:
        loss = lambda model, batch: model(batch[:, :1]).mean()  # noqa: E731
        tl.fit(torch.nn.Linear(1, 1), endless, loss=loss, out=tmp_path, steps=60, save_every=60, callbacks=[Measure()])
    finally:
        tracemalloc.stop()
    assert used[59] - used[9] < 3e6  # a single batch has 3.2 MB


def test_epochs_replay_and_streams_that_cannot_work(tmp_path, monkeypatch):
    def fit(data, valid=None, **more):
        return tl.fit(Numbers(), data, valid, out=tmp_path, batch_size=8, **more)

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="may be endless.*Give steps"):
        patch.setattr(streams, "_SECONDS_TO_COUNT", 0.05)
        fit(lambda: count(), epochs=1)
    with pytest.raises(ValueError, match="without calling it"):
        fit(shuffled(), steps=1)
    with pytest.raises(ValueError, match="train is empty"):
        fit(lambda: iter(()), steps=1)
    once = iter(range(40))
    with pytest.raises(ValueError, match="must start again"):
        fit(lambda: once, steps=9)
    monkeypatch.setattr(validation, "_LONG_VALIDATION", 50)
    monkeypatch.setattr(validation, "_ENDLESS_VALIDATION", 100)
    with pytest.raises(ValueError, match="valid has not ended"), pytest.warns(UserWarning, match="give it an end"):
        fit(shuffled, lambda: count(), steps=1)

    run = fit(shuffled, epochs=2, overwrite=True)
    assert run.step == 12 and tl.check(Numbers(), lambda: iter([1] * 9), lr=0.1)
    with pytest.raises(ValueError, match="stream.*replayed"):
        run.replay(3)


def test_a_loaders_batches_are_not_batched_again(tmp_path):
    loader = DataLoader(torch.arange(48), 6, shuffle=True, num_workers=1)

    def cycled():
        while True:
            yield from loader

    def one_by_one():
        return (number for batch in loader for number in batch)

    for data, size in ((cycled, 6), (one_by_one, 32)):
        tl.fit(recipe := Recorder(), data, out=tmp_path / data.__name__, steps=16)
        assert np.shape(recipe.seen) == (16, size) and first_two_epochs(recipe.seen) == [ALL, ALL]


def test_a_chain_of_which_only_one_link_divides_itself(tmp_path):
    tl.fit(recipe := Numbers(), Divided() + Naive(), out=tmp_path, epochs=1, batch_size=8, workers=2)
    assert first_two_epochs(recipe.seen) == [ALL, ALL]
    with pytest.raises(tl.RunFailed, match="chains streams that divide themselves"):
        tl.fit(Numbers(), Divided() + Naive(), out=tmp_path / "ranks", steps=1, processes=2)
