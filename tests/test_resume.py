"""What a second call of fit does with a folder."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from toys import Denoiser, Points, assert_identical, assert_same_run, fit_until, snapshot

import trainlab as tl

CELL = """
import torch, trainlab as tl
from torch import nn

SIGMA = 0.5

def corrupt(x):
    return x + SIGMA * torch.randn_like(x)

class Block(nn.Module):
    def forward(self, x):
        return x.tanh()

class Toy(tl.Recipe):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), Block(), nn.Dropout(dropout), nn.Linear(8, 2))
        self.calls = 0

    def loss(self, batch):
        self.calls += 1
        return (self.net(corrupt(batch)) - batch).square().mean()

recipe = Toy()
run = tl.fit(recipe, torch.ones(10, 2), out=OUT, steps=4, lr=0.01, schedule=lambda step: 1 / step, **MORE)
"""


def run_cell(out, source=CELL, **more):
    namespace = {"__name__": "__main__", "OUT": out, "MORE": more}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    "old, new, named",
    [
        (".square()", ".abs()", "code of Toy.loss"),
        ("x + SIGMA", "x - SIGMA", "code of corrupt"),
        ("x.tanh()", "x.sin()", "code of Block.forward"),
        ("SIGMA = 0.5", "SIGMA = 0.25", r"SIGMA +0.5 +\| 0.25"),
        ("Toy()", "Toy(dropout=0.3)", r"net.2.p +0.1 +\| 0.3"),
        ("8", "6", r"shape of net.0.weight +\(8, 2\) +\| \(6, 2\)"),
        ("ones(10", "ones(11", r"length of train +10 +\| 11"),
        ("lr=0.01", "lr=0.02", r"lr +0.01 +\| 0.02"),
        ("1 / step", "2 / step", "code of schedule"),
        ("    def loss", "    def collate(self, items): return -torch.stack(items)\n    def loss", "methods of Toy"),
    ],
)
def test_an_edit_is_refused_with_the_ways_out(tmp_path, old, new, named):
    run_cell(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=named) as refusal:
        run_cell(tmp_path, CELL.replace(old, new))
    assert all(way in str(refusal.value) for way in ("another out", "overwrite=True", "allow_changes=True"))
    assert snapshot(tmp_path) == before


def test_the_same_cell_again_is_no_change_and_trains_no_further(tmp_path):
    first = run_cell(tmp_path)
    before = snapshot(tmp_path)
    again = run_cell(
        tmp_path, "\n\n" + CELL.replace("        self.calls += 1", "        # note\n        self.calls += 1")
    )
    assert again["recipe"].calls == 0 and snapshot(tmp_path) == before
    assert_identical(again["recipe"].state_dict(), first["recipe"].state_dict())
    exec(CELL.splitlines()[-1], first)  # the same object, whose counter has moved
    assert first["run"].status == "finished"


@pytest.mark.cold
def test_the_same_code_in_a_new_interpreter_is_no_change_and_an_edit_shows_its_lines(tmp_path):
    def run_script(source):
        (tmp_path / "script.py").write_text(f"OUT, MORE = {str(tmp_path / 'run')!r}, {{}}\n{source}")
        return subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)

    run_cell(tmp_path / "run")
    assert "from step 4" in run_script(CELL.replace("steps=4", "steps=6")).stdout
    refusal = run_script(CELL.replace(".square()", ".abs()")).stderr
    assert any(".square().mean() | return" in line and ".abs()" in line for line in refusal.splitlines())


def test_the_ways_out(tmp_path, capsys):
    run_cell(tmp_path)
    edited = CELL.replace(".square()", ".abs()")
    assert run_cell(tmp_path, edited, allow_changes=True)["run"].changes == []
    assert "from before your changes" in capsys.readouterr().out

    longer = edited.replace("steps=4", "steps=6").replace("lr=0.01", "lr=0.06")
    run = run_cell(tmp_path, longer, allow_changes=True)["run"]
    assert [(change["step"], change["what"]) for change in run.changes] == [
        (4, "code of Toy.loss"),
        (4, "lr"),
        (4, "steps"),
    ]
    assert run.history["train/lr"][[4, 6]].tolist() == pytest.approx([0.0025, 0.01])
    assert run_cell(tmp_path, longer)["run"].step == 6

    (tmp_path / "notes.txt").write_text("mine")
    fresh = run_cell(tmp_path, overwrite=True)["run"]
    assert (fresh.step, fresh.checkpoints, fresh.changes) == (4, [4], [])
    assert list(run.history.index) == [1, 2, 3, 4] and (tmp_path / "notes.txt").exists()


def test_allow_changes_keeps_what_still_fits(tmp_path):
    tl.fit(Denoiser(), Points(), out=tmp_path, steps=3, ema=0.5)
    before = tl.Run(tmp_path).weights()["net.3.bias"]
    run = tl.fit(Denoiser(width=5), Points(), out=tmp_path, steps=4, lr=0, ema=(0.5, 0.9), allow_changes=True)
    assert torch.equal(run.weights()["net.3.bias"], before) and run.weights(ema=0.9)["net.0.bias"].shape == (5,)


def test_more_steps_stretch_the_schedule_and_fewer_train_nothing(tmp_path, capsys):
    for steps in (4, 8, 2):
        run = tl.fit(Denoiser(), Points(), out=tmp_path, steps=steps, lr=1, schedule="linear")
    assert "stretched" in capsys.readouterr().out
    assert run.history["train/lr"].tolist() == [1, 0.75, 0.5, 0.25, 0.5, 0.375, 0.25, 0.125]


def test_a_schedule_that_holds_is_said_to_stretch_too(tmp_path, capsys):
    for steps in (4, 8):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=steps, schedule="hold")
    assert "the hold schedule is stretched" in capsys.readouterr().out


def test_a_constant_that_was_edited_is_reported_but_not_one_that_was_rounded_differently(tmp_path, recwarn):
    def warnings_with(constant, steps):
        recipe = Denoiser()
        recipe.register_buffer("constant", torch.tensor(constant))
        tl.fit(recipe, Points(), out=tmp_path, steps=steps)
        return [warning for warning in recwarn if "differs from the checkpoint's" in str(warning.message)]

    assert not warnings_with([1.0, 1e-4], steps=2)
    assert not warnings_with([1.0, 1e-4 + 1e-7], steps=3)
    assert warnings_with([1.0, 2e-4], steps=4)


def test_a_failure_is_raised_as_it_is_and_the_same_call_resumes(tmp_path, monkeypatch):
    class Fragile(Denoiser):
        def loss(self, batch):
            if str(tl.progress().step) == os.environ.get("FAIL_AT"):
                raise ZeroDivisionError("on purpose")
            return super().loss(batch)

    settings = dict(steps=12, save_every=4, sample_every=1)
    monkeypatch.setenv("FAIL_AT", "8")
    with pytest.raises(ZeroDivisionError):
        tl.fit(Fragile(), Points(), out=tmp_path / "a", **settings)
    failed = tl.Run(tmp_path / "a")
    assert (failed.status, failed.step, failed.checkpoints) == ("failed", 7, [4]) and "on purpose" in failed.error
    monkeypatch.delenv("FAIL_AT")
    runs = [tl.fit(Fragile(), Points(), out=tmp_path / name, **settings) for name in "ab"]
    assert_same_run(*runs)
    assert all(json.loads(line) for line in (tmp_path / "a" / "metrics.jsonl").read_text().splitlines())


def test_a_copy_resumes_elsewhere(tmp_path, monkeypatch):
    fit_until(3, monkeypatch, Denoiser(), Points(), out=tmp_path / "a", steps=6)
    shutil.copytree(tmp_path / "a", tmp_path / "café b")
    assert_same_run(*(tl.fit(Denoiser(), Points(), out=tmp_path / name, steps=6) for name in ("a", "café b")))


def test_best_is_the_best_validation_and_keep_bounds_the_rest(tmp_path):
    run = tl.fit(Denoiser(), Points(), Points(9), out=tmp_path, steps=30, lr=0.7, valid_every=1, save_every=30, keep=1)
    best = run.history["valid/loss"].idxmin()
    assert best < 30 and run.checkpoints == [best, 30]
    assert_identical(dict(run.load("best", into=Denoiser()).state_dict()), run.weights(best))


def test_init_from_starts_at_zero_and_lists_what_did_not_match(tmp_path, capsys):
    first = tl.fit(Denoiser(), Points(), out=tmp_path / "a", steps=3)
    second = tl.fit(Denoiser(), Points(), out=tmp_path / "b", steps=1, lr=0, init_from=first)
    assert_identical(second.weights(), first.weights())
    save_file({"net.3.bias": torch.ones(4), "spare": torch.ones(1)}, tmp_path / "w.safetensors")
    third = tl.fit(Denoiser(), Points(), out=tmp_path / "c", steps=1, lr=0, init_from=tmp_path / "w.safetensors")
    printed = capsys.readouterr().out
    assert (
        third.weights()["net.3.bias"].tolist() == [1] * 4 and "spare: absent" in printed and "net.0.weight" in printed
    )


@pytest.mark.parametrize(
    "mistake, named",
    [
        (dict(steps=None), "steps and epochs"),
        (dict(batch_size=0), "batch_size=0"),
        (dict(precision="fp8"), "'fp8'"),
        (dict(schedule="cosin"), "'cosin'"),
        (dict(processes=40), "processes=40"),
        (dict(monitor="valid/ged"), "needs validation data"),
        (dict(init_from="nowhere"), "nowhere"),
    ],
)
def test_a_mistake_is_named_and_destroys_nothing(tmp_path, mistake, named):
    tl.fit(Denoiser(), Points(), out=tmp_path, steps=1)
    before = snapshot(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=named):
        tl.fit(Denoiser(), Points(), out=tmp_path, **dict(steps=2, overwrite=True) | mistake)
    assert snapshot(tmp_path) == before


def test_other_peoples_files_are_never_touched(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "thesis.txt").write_text("mine")
    with pytest.raises(ValueError, match="not a run's"):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=1, overwrite=True)
    assert list(snapshot(tmp_path).values()) == [b"mine"]


def test_a_run_cannot_name_code_to_import(tmp_path, monkeypatch):
    run = tl.fit(Denoiser(), Points(), out=tmp_path / "run", steps=1)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    run.directory.update_record(recipe={"module": "planted", "class": "X", "config": {}})
    with pytest.raises(ValueError, match="into="):
        run.load()


def test_fit_leaves_the_callers_generator_alone(tmp_path):
    recipe, data, state = Denoiser(), Points(), torch.get_rng_state()
    tl.fit(recipe, data, out=tmp_path, steps=2)
    assert torch.equal(torch.get_rng_state(), state)
