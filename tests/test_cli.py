"""The trainlab command."""

import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from test_segmentation_data import LESIONS, save, write_archives, write_tree

import trainlab as tl

TRAINLAB = Path(sys.executable).with_name("trainlab")
TINY = ["--image-size", "16", "--width", "8", "--multipliers", "1,2", "--respacing", "3", "--batch-size", "4"]
MINE = """
import torch, trainlab as tl

class Mean(tl.Recipe):
    def __init__(self, fail):
        super().__init__()
        self.mean, self.fail = torch.nn.Parameter(torch.zeros(())), fail

    def loss(self, batch):
        print("chatter")
        if self.fail:
            raise ValueError("from inside the loss")
        return (batch - self.mean).square().mean()

def make(size: int = 4, fail: bool = False):
    return tl.Experiment(Mean(fail), torch.ones(size), settings={"steps": 3})
"""
UNUSABLE = """
class Unreadable(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise OSError("no such picture")

def make_unusable():
    return Mean(False), Unreadable()
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_tree(root / "data")
    words = [TRAINLAB, "train", "segmentation", "--data", "data", "--out", "run", "--steps", "3", "--processes", "2"]
    done = subprocess.run([*words, *TINY, "--ema", "0.5", "--json"], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0 and json.loads(done.stdout)["status"] == "finished", done.stderr
    assert "parameters" in done.stderr
    return root


def test_eval_scores_the_test_split_beside_the_baselines(call, trained):
    scores = call("eval", trained / "run", "--json")
    assert (scores["split"], scores["examples"], scores["samples"]) == ("test", 2, 16)
    assert all({"ged", "hm_iou", "ci"} <= one.keys() for one in (scores, *scores["baseline"].values()))
    assert scores["baseline"].keys() == {"empty", "image_blind"}
    assert call("eval", trained / "run", "--split", "all", "--ema", "0.5", "--which", "3", "--json")["examples"] == 20
    assert "[0.5]" in call("eval", trained / "run", "--ema", "0.9", status=2)


def test_eval_takes_other_patients(call, trained, tmp_path):
    write_archives(tmp_path)
    scores = call("eval", trained / "run", "--data", tmp_path / "lesions_test.npz", "--json")
    empty = np.mean([[not mask.any() for mask in masks] for _, masks in LESIONS[18:]])
    assert scores["examples"] == 2 and scores["baseline"]["empty"]["hm_iou"] == pytest.approx(empty)


def test_changed_data_is_noticed(call, tmp_path):
    write_tree(tmp_path / "data")
    words = ["train", "segmentation", "--data", tmp_path / "data", "--out", tmp_path / "run", "--steps", 1, *TINY]
    call(*words)
    for file in (tmp_path / "data").rglob("images/*.png"):
        save(file, LESIONS[0][0])
    assert "contents of train" in call(*words, status=2)
    assert "has changed" in call("eval", tmp_path / "run", status=2)


def test_sample_writes_each_images_maps_at_its_own_size(call, trained, tmp_path):
    save(tmp_path / "in" / "scan.PNG", LESIONS[0][0][:20])
    save(tmp_path / "in" / "scan.jpg", LESIONS[1][0])
    assert (
        call("sample", trained / "run", "--data", tmp_path / "in", "--out", tmp_path / "out", "--json")["examples"] == 2
    )
    folders = sorted(path for path in (tmp_path / "out").iterdir() if path.is_dir())
    assert {PIL.Image.open(folder / "mean.png").size for folder in folders} == {(32, 20), (32, 32)}

    call("sample", trained / "run", "--out", tmp_path / "own", "--samples", 4, "--sampler", "ddpm")
    folder = next((tmp_path / "own").glob("LIDC*"))
    masks = np.stack([PIL.Image.open(file) for file in folder.glob("mask-*.png")]) / 255
    assert len(masks) == 4 and np.isin(masks, [0, 1]).all()
    assert np.allclose(np.asarray(PIL.Image.open(folder / "mean.png")) / 255, masks.mean(0), atol=0.01)
    assert np.allclose(np.asarray(PIL.Image.open(folder / "uncertainty.png")) / 255, 4 * masks.var(0), atol=0.01)


def test_flags_override_the_config_file_which_overrides_the_preset(call, tmp_path):
    (tmp_path / "c.yaml").write_text("\ufefflr: 1e-4\r\nepochs: 9\r\nmodel:\r\n  kl-weight: 0\r\n  augment: no\r\n")
    call("train", "segmentation", "--config", tmp_path / "c.yaml", "--steps", 1, "--out", tmp_path / "run", *TINY)
    run = tl.Run(tmp_path / "run")
    config = run.load().config
    assert (run.step, run.settings["lr"], config.kl_weight, config.augment, config.target) == (
        1,
        1e-4,
        0,
        False,
        "mask",
    )


@pytest.mark.parametrize(
    "words, named",
    [
        ("train segmentation --data nowhere", "nowhere does not exist"),
        ("train segmentation --steps many", "whole number"),
        ("train segmentation --steps 0", "steps=0"),
        ("train segmentation --preset papr", "Did you mean paper?"),
        ("train segmentation --use-kl", "not an option"),
        ("train segmentation --config none.toml", "none.toml"),
        ("train nomodule:f", "cannot be imported"),
        ("train", "needs a recipe"),
        ("eval .", "not a run"),
    ],
)
def test_bad_input_gets_one_plain_message(call, tmp_path, monkeypatch, words, named):
    monkeypatch.chdir(tmp_path)
    errors = call(*words.split(), status=2)
    assert named in errors and len(errors.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_a_users_own_function(call, tmp_path, monkeypatch):
    (tmp_path / "my_own.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert call("train", "my_own:make", "--size", 8, "--epochs", 2, "--batch-size", 4, "--json")["step"] == 4
    assert call("check", "my_own.py:make", "--size", 8, "--json")["examples"] == 8
    assert "into=Mean" in call("eval", "runs/make", status=2)
    for processes in (1, 2):
        errors = call("train", "my_own:make", "--fail", "--overwrite", "--processes", processes, status=1)
        assert "Traceback" in errors and "from inside the loss" in errors


def test_a_terminal_gets_a_bar_and_the_log_plain_lines(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    subprocess.run(
        [TRAINLAB, "train", "mine:make"], cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=terminal, check=True
    )
    shown = os.read(reader, 65536).decode()
    os.close(reader), os.close(terminal)
    assert "% |" in shown and "finished at step 3" in shown
    log = (tmp_path / "runs/make/logs/rank-0.log").read_bytes()
    assert b"step 3/3  train/loss" in log and b"\r" not in log


def test_a_file_inside_a_package_is_asked_for_as_a_module(tmp_path):
    (package := tmp_path / "study").mkdir()
    (package / "mine.py").write_text(MINE)
    (package / "experiment.py").write_text("from .mine import make")
    done = subprocess.run([TRAINLAB, "train", "study/experiment.py:make"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "such as study.experiment:make" in done.stderr


def test_paths_with_spaces_accents_and_a_tilde(call, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mes données").mkdir()
    (tmp_path / "mes données/été 1.txt").write_text("un deux trois\n" * 60)
    settings = "data: ~/mes données/été 1.txt\nout: ~/mes données/à voir\nlr: 1e-4\nschedule: Cosine\nsample-steps: 2\n"
    (tmp_path / "mes données/réglages.yaml").write_text(settings, encoding="utf-8-sig")
    call("train", "text", "--config", "~/mes données/réglages.yaml", "--steps", 2)
    run = tl.Run("~/mes données/à voir")
    assert run.path.parent == tmp_path / "mes données" and run.settings["lr"] == 1e-4
    assert tl.load(run.export("~/modèle 1")).sample(1)[0].tokens is not None and (tmp_path / "modèle 1").is_dir()


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use(call, tmp_path, monkeypatch):
    from trainlab.recipes.text.commands import experiment

    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / "cache"))
    assert "no entries" in call("cache")
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text("one\ntwo\nthree\n")
    call("check", "text", "--data", tmp_path / "a.txt")
    in_use = experiment(tmp_path / "b.txt")
    assert "a.txt" in call("cache") and len(call("cache", "list", "text", "--json")["entries"]) == 2
    assert call("cache", "clear", "speech", "--json")["removed"] == 0
    cleared = call("cache", "clear", "--json")
    assert cleared["removed"] == 1 and [entry["source"] for entry in cleared["entries"]] == [str(tmp_path / "b.txt")]
    assert in_use.recipe.tokenizer.decode(in_use.train[0]) == "one" and (tmp_path / "a.txt").exists()


def test_a_reader_that_has_left_causes_no_traceback(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    environment = os.environ | {"TRAINLAB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "trainlab", "cache"]
    ended = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=environment, check=False)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_check_exits_2_when_nothing_is_usable(call, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "unusable.py").write_text(MINE + UNUSABLE)
    assert "none of this data is usable" in call("check", "unusable:make_unusable", status=2)


def test_input_beyond_the_limits_is_refused_by_name(call, tmp_path):
    (tmp_path / "one.jsonl").write_bytes(b"[" * 51_000_000)
    assert "one.jsonl, line 1 is over 50,000,000" in call("train", "text", "--data", tmp_path / "one.jsonl", status=2)
    tmp_path.joinpath(*"d" * 103).mkdir(parents=True)
    assert "more than 100 deep" in call("check", "text", "--data", tmp_path / "d", status=2)
