"""Seeded properties of the data order, the two indexes and the metrics reader."""

import io
import json
import math
import tarfile
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainlab as tl
from trainlab.engine.base.processes import Group
from trainlab.engine.data.loading import deal
from trainlab.engine.data.order import indices_of
from trainlab.engine.store import history
from trainlab.engine.store.history import HistoryReader, append_start, row_line
from trainlab.recipes.speech.manifests import Manifest

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
sizes, seeds = st.integers(1, 40), st.integers(0, 2**40)


@seeded
@given(seeds, sizes, sizes, sizes, st.integers(1, 5))
def test_every_epoch_is_a_permutation_however_it_is_dealt(seed, examples, batch, micro, ranks):
    stream = []
    for step in range(1, math.ceil(2 * examples / batch) + 1):
        indices = indices_of(range(examples), seed, step, batch)
        shares = (deal("train", step, indices, micro, Group(torch.device("cpu"), rank, ranks)) for rank in range(ranks))
        stream += [n for part in sorted(sum(shares, []), key=lambda part: part.offset) for n in part.indices]
        assert len(stream) == step * batch
    assert sorted(stream[:examples]) == sorted(stream[examples : 2 * examples]) == list(range(examples))


@seeded
@given(seeds, st.lists(st.integers(1, 9), min_size=1, max_size=40), st.integers(1, 8), st.permutations(range(1, 9)))
def test_other_orders_depend_on_the_step_alone_and_lose_nothing(seed, lengths, batch, steps):
    data = range(len(lengths))
    for make in (lambda: tl.ByLength(data, lengths, pool=2), lambda: tl.Mix([data, range(3)], [2, 1])):
        used = make()
        assert all(indices_of(used, seed, n, batch) == indices_of(make(), seed, n, batch) for n in steps)
    grouped, plain = (
        [i for n in steps for i in indices_of(d, seed, n, batch)] for d in (tl.ByLength(data, lengths, 2), data)
    )
    assert Counter(grouped) == Counter(plain)


words = st.text(st.characters(categories=["L", "N", "P"], exclude_characters='|"'), min_size=1, max_size=9)
rows = st.tuples(words, st.lists(st.integers(0, 9999), min_size=1, max_size=5), st.integers(0, 2))


@seeded
@given(
    st.lists(rows, min_size=1, max_size=9),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_a_manifests_index_finds_each_row_and_its_line(entries, newline, encoding, last_newline):
    lines, expected = [], []
    for n, (text, ids, blanks) in enumerate(entries):
        lines += [" " * blank for blank in range(blanks)] + [f"en|{n}.wav|{text}|{' '.join(map(str, ids))}"]
        expected.append((f"{n}.wav", text, " ".join(map(str, ids)), f"line {len(lines)}"))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "list.txt")).write_bytes((newline.join(lines) + newline * last_newline).encode(encoding))
        manifest = Manifest(file)
        found = [manifest[n] for n in reversed(range(len(manifest)))][::-1]
    assert [(e.audio, e.text, e.ids, e.place.rpartition(", ")[2]) for e in found] == expected


members = st.dictionaries(st.sampled_from(["png", "txt", "in.json"]), st.binary(max_size=1100), min_size=1)
formats = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])


@seeded
@given(st.lists(st.tuples(st.integers(1, 130), members), min_size=1, max_size=6), formats, st.floats(0, 1))
def test_a_shards_index_finds_each_sample_and_a_cut_never_gives_a_wrong_one(samples, kind, share):
    expected = [{"__key__": f"{'é' * length}{n}", **parts} for n, (length, parts) in enumerate(samples)]
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(file := Path(folder, "a.tar"), "w", format=kind) as tar:
            for sample, (_, parts) in zip(expected, samples, strict=True):
                for part, content in parts.items():
                    member = tarfile.TarInfo(f"{sample['__key__']}.{part}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
            end = tar.offset

        def read(shards):
            return [{k: v for k, v in shards[n].items() if k != "__url__"} for n in range(len(shards))]

        assert read(tl.Shards(file)) == expected
        file.write_bytes(file.read_bytes()[: int(share * end)])
        cut = tl.Shards(file, strict=False)
        assert cut.problems and read(cut) == expected[: len(cut)]


metrics = st.dictionaries(st.sampled_from(["train/loss", "valid/é", 'a"\n']), st.floats(), min_size=1)
events = st.one_of(metrics, st.floats(0, 1), st.integers(1, 12))


@seeded
@given(st.lists(events, max_size=25))
def test_the_metrics_reader_follows_rows_kills_and_resumes(story):
    """A dict is a row, a float a resume from that share of the way, and an int a kill so many bytes into a row."""
    with tempfile.TemporaryDirectory() as folder:
        append_start(file := Path(folder, "metrics.jsonl"), step := 0)
        follower, expected = HistoryReader(file), {}
        for event in story:
            if not isinstance(event, float):
                with file.open("a") as lines:
                    lines.write(
                        row_line(step + 1, event) if isinstance(event, dict) else row_line(99, {"x": 1})[:event]
                    )
            if isinstance(event, dict):
                expected[step := step + 1] = event
            assert json.dumps(follower.rows(), sort_keys=True) == json.dumps(expected, sort_keys=True)
            if not isinstance(event, dict):
                append_start(file, step := int(event * step) if isinstance(event, float) else step)
                expected = {n: row for n, row in expected.items() if n <= step}
        assert json.dumps(HistoryReader(file).rows(), sort_keys=True) == json.dumps(expected, sort_keys=True)
        assert max((n for n, _ in HistoryReader(file, tail=400).latest().values()), default=step) == step


rows = st.builds(row_line, st.integers(1, 30), metrics)
lines = st.one_of(
    rows, rows, rows, st.sampled_from(['{"event": "start", "step": 9}\n', '{"step": 3, "x\n', '{"a": 1}\n'])
)


@seeded
@given(st.lists(lines, max_size=40))
def test_a_history_reads_the_same_in_blocks_as_line_by_line(story):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        (file := Path(folder, "metrics.jsonl")).write_text("".join(story))
        slowly, damage = HistoryReader(file).rows(), [str(warning.message) for warning in heard]
        with mock.patch.object(history, "_WORTH_ARROW", 1):
            assert json.dumps(HistoryReader(file).rows(), sort_keys=True) == json.dumps(slowly, sort_keys=True)
        assert [str(warning.message) for warning in heard] == 2 * damage
