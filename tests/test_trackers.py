"""The real clients, W&B's offline, checked by reading back what they wrote."""

import json
import os
import shutil
import signal
import struct
from unittest import mock

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Denoiser, Points
from wandb.proto.wandb_internal_pb2 import Record

import trainlab as tl
from trainlab.engine.launch import trackers as launching
from trainlab.lab import trackers


class Showy(Denoiser):
    def __init__(self):
        super().__init__()
        self.net[3].bias.requires_grad_(False)

    def previews(self, batch):
        weight = self.net[0].weight
        return {
            "picture": tl.Image(weight),
            "sound": tl.Audio(weight.flatten(), 8000),
            "words": tl.Text("<b>so</b>"),
            "spread": tl.Histogram(weight),
            "nothing": tl.Histogram([float("nan")]),
            "scores": tl.Table([["<b>\nso", 0.5], [7, float("nan")]] * 51, columns=["text", "score"]),
        }


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, home)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def wandb_records(run):
    """A .wandb file is a short header, then records in pieces that do not cross blocks of 32 KB."""
    for file in sorted((run.path / "trackers" / "wandb").glob("wandb/offline-*/*.wandb")):
        content, at, record = file.read_bytes(), 7, b""
        while at + 7 <= len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32_768 if -at % 32_768 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


def test_both_trackers_follow_a_run_and_catch_up_afterwards(tmp_path):
    settings = dict(out=tmp_path, log_every=1, save_every=2, valid_every=2, keep=9)
    tl.fit(Showy(), Points(), Points(9), steps=4, trackers=("wandb+gradients+checkpoints", "tensorboard"), **settings)
    (tmp_path / "checkpoints/step-4").rename(tmp_path / "lost")  # so that steps 3 and 4 are logged twice
    run = tl.fit(Showy(), Points(), Points(9), steps=6, trackers="tensorboard", **settings).sync("wandb")
    losses = run.history["train/loss"].to_dict()

    board = EventAccumulator(
        str(tmp_path / "trackers" / "tensorboard"), {"images": 0, "audio": 0, "histograms": 0}
    ).Reload()
    assert {event.step: event.value for event in board.Scalars("train/loss")} == pytest.approx(losses)
    assert board.Images("previews/picture")[-1].encoded_image_string == run.previews()[0].path.read_bytes()
    assert board.Audio("previews/sound")[-1].sample_rate == 8000 and board.Histograms("gradients/net.0.weight")
    assert board.Tensors("previews/words/text_summary")[-1].tensor_proto.string_val == [b"    <b>so</b>\n"]
    assert board.Histograms("histograms/spread")[-1].histogram_value.num == 64 and board.Images("previews/spread")
    table = board.Tensors("previews/scores/text_summary")[-1].tensor_proto.string_val[0].decode().splitlines()
    assert table[:3] == ["    text    score", "    <b> so  0.5", "    7       nan"] and "of 102 rows" in table[-1]
    assert b'"batch_size": 32' in board.Tensors("config/text_summary")[-1].tensor_proto.string_val[0]

    records = list(wandb_records(run))
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    assert {row["step"]: row["train/loss"] for row in rows if "train/loss" in row} == losses
    kinds = {value for row in rows for key, value in row.items() if key.endswith("_type")}
    assert {"image-file", "audio-file", "table-file", "histogram"} <= kinds
    assert {sum(row["histograms/spread/values"]) for row in rows if "histograms/spread/values" in row} == {64}
    table = json.loads(next(tmp_path.glob("trackers/wandb/**/previews/scores_*.table.json")).read_text())
    assert table["columns"] == ["text", "score"] and table["data"][0] == ["<b>\nso", 0.5]
    assert "of 102 rows" in table["data"][-1][0]
    starts = [record.run.run_id for record in records if record.HasField("run")]
    assert len(starts) >= 2 and len(set(starts)) == 1
    assert any(item.key == "batch_size" for record in records for item in record.config.update)
    uploaded = {entry.path for record in records for entry in record.artifact.manifest.contents}
    assert {"weights.safetensors", next(tmp_path.glob("checkpoints/base-*")).name} <= uploaded


def test_sync_sends_everything_to_a_new_destination(tmp_path, monkeypatch):
    run, client = tl.fit(Denoiser(), Points(), out=tmp_path, steps=3), mock.Mock()
    monkeypatch.setattr(trackers, "WandB", lambda *_: client)
    for project, rows in [("first", 3), ("first", 3), ("second", 6)]:
        monkeypatch.setenv("WANDB_PROJECT", project)
        trackers.copy_run(run, "wandb", follow=False)
        assert client.scalars.call_count == rows


def test_a_checkpoint_that_is_pruned_before_or_during_its_upload_is_passed_over(tmp_path, monkeypatch):
    run = tl.fit(Denoiser(), Points(), out=tmp_path, steps=4, save_every=1, keep=9)
    client, add_dir = mock.Mock(id="run"), wandb.Artifact.add_dir

    def add_while_pruning(artifact, folder):
        if folder.endswith("step-1"):
            shutil.rmtree(folder)
        add_dir(artifact, folder)
        if folder.endswith("step-2"):
            shutil.rmtree(folder)

    monkeypatch.setattr(wandb, "init", lambda **_: client)
    monkeypatch.setattr(wandb.Artifact, "add_dir", add_while_pruning)
    trackers.copy_run(run, "wandb+checkpoints", follow=False)
    assert [call.args[0].metadata["step"] for call in client.log_artifact.call_args_list] == [3, 4]

    client.log_artifact.side_effect = ValueError("over the quota")
    run = tl.fit(Denoiser(), Points(), out=tmp_path, steps=5, keep=9)
    with pytest.raises(ValueError, match="over the quota"):  # any other failure is still reported
        trackers.copy_run(run, "wandb+checkpoints", follow=False)


def test_a_tracker_that_fails_or_stalls_never_stops_training(tmp_path, monkeypatch):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "wandb.py").write_text("raise RuntimeError('the service is down')")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    with pytest.warns(UserWarning, match="wandb failed: RuntimeError: the service is down"):
        run = tl.fit(Denoiser(), Points(), out=tmp_path / "a", steps=3, trackers=["wandb"])

    (tmp_path / "broken" / "wandb.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(launching, "PATIENCE", 0.5)
    with pytest.warns(UserWarning, match="has not caught up") as caught:
        stalled = tl.fit(Denoiser(), Points(), out=tmp_path / "b", steps=3, trackers=["wandb"])
    os.kill(int(str(caught[-1].message).partition("process ")[2].partition(".")[0]), signal.SIGKILL)
    assert run.status == stalled.status == "finished" and torch.equal(
        run.weights()["net.0.bias"], stalled.weights()["net.0.bias"]
    )
