"""What must not matter: stopping, the number of processes, accumulation, workers and intervals."""

import math

import pytest
import torch
from torch import nn
from toys import Denoiser, Points, assert_close_weights, assert_identical, assert_same_run, checkpoint, fit_until

import trainlab as tl

SETTINGS = dict(steps=24, batch_size=12, micro_batch=4, lr=0.01, clip=0.5, schedule="cosine", warmup=3, ema=(0.5, 0.9))
SETTINGS |= dict(log_every=2, valid_every=5, save_every=100)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tl.fit(Denoiser(), Points(), Points(21), out=tmp_path_factory.mktemp("unbroken"), **SETTINGS)


@pytest.fixture(scope="module")
def unbroken_on_two(tmp_path_factory):
    recipe = Denoiser()
    run = tl.fit(recipe, Points(), Points(21), out=tmp_path_factory.mktemp("two"), processes=2, **SETTINGS)
    assert_identical(dict(recipe.state_dict()), run.weights())
    return run


def test_stopped_in_mid_epoch_and_resumed_equals_unbroken(unbroken, tmp_path, monkeypatch, capsys):
    for step in (7, 13):
        fit_until(step, monkeypatch, Denoiser(), Points(), Points(21), out=tmp_path, **SETTINGS)
    recipe = Denoiser()
    nn.init.normal_(recipe.net[0].weight)
    resumed = tl.fit(recipe, Points(), Points(21), out=tmp_path, **SETTINGS)
    assert "from step 13" in capsys.readouterr().out
    assert checkpoint(resumed).keys() == {"weights", "optimizers", "ema0.5", "ema0.9"}
    assert_same_run(resumed, unbroken)
    assert resumed.previews()[0].path.read_bytes() == unbroken.previews()[0].path.read_bytes()


def test_resume_is_exact_on_two_processes(unbroken_on_two, tmp_path, monkeypatch):
    fit_until(7, monkeypatch, Denoiser(), Points(), Points(21), out=tmp_path, processes=2, **SETTINGS)
    resumed = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path, processes=2, workers=1, **SETTINGS)
    assert_same_run(resumed, unbroken_on_two)


def test_one_process_equals_two(unbroken, unbroken_on_two):
    for ema in (None, 0.5, 0.9):
        assert_close_weights(unbroken, unbroken_on_two, ema=ema)
    difference = (unbroken.history - unbroken_on_two.history).drop(columns="speed/examples_per_second")
    assert difference.abs().max().max() < 1e-5
    assert (unbroken.weights()["net.0.weight"] - Denoiser().net[0].weight).abs().max() > 0.01


def test_process_count_may_change_at_a_resume(unbroken, tmp_path, monkeypatch):
    fit_until(7, monkeypatch, Denoiser(), Points(), Points(21), out=tmp_path, processes=3, **SETTINGS)
    resumed = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path, **SETTINGS | {"micro_batch": None})
    assert resumed.settings["micro_batch"] == 4
    assert_close_weights(resumed, unbroken)
    assert_close_weights(resumed, unbroken, ema=0.9)


def test_resume_says_when_micro_batch_must_shrink(tmp_path, capsys):
    tl.fit(Denoiser(), Points(), out=tmp_path, steps=2, batch_size=8)
    run = tl.fit(Denoiser(), Points(), out=tmp_path, steps=4, batch_size=8, processes=2)
    assert "micro_batch changes from 8 to 4" in capsys.readouterr().out
    assert (run.status, run.step) == ("finished", 4)


@pytest.mark.parametrize("change", [dict(valid_every=1, sample_every=1, log_every=1, save_every=1), dict(workers=2)])
def test_intervals_and_workers_change_no_weight(unbroken, tmp_path, change):
    run = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path, **SETTINGS | change)
    assert_identical(checkpoint(run), checkpoint(unbroken))
    assert run.history["valid/loss"][20] == unbroken.history["valid/loss"][20]


def test_another_seed_gives_other_weights(unbroken, tmp_path):
    run = tl.fit(Denoiser(), Points(), out=tmp_path, seed=1, **SETTINGS)
    assert not torch.allclose(run.weights()["net.0.weight"], unbroken.weights()["net.0.weight"], atol=1e-3)


def test_learning_rate_depends_on_the_update_alone(unbroken, unbroken_on_two, tmp_path):
    other = tl.fit(Denoiser(), Points(9), out=tmp_path, **SETTINGS | dict(batch_size=5, micro_batch=1, seed=3))
    expected = [0.01 * (k / 3 if k <= 3 else (1 + math.cos(math.pi * (k - 4) / 21)) / 2) for k in range(2, 25, 2)]
    for run in (unbroken, unbroken_on_two, other):
        assert run.history["train/lr"].dropna().tolist() == pytest.approx(expected, rel=1e-12)


class Tokens(tl.Recipe):
    """A mean over tokens, with dropout and noise. It notes its draws, so that the whole batch can be redone by hand."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -1.0]))
        self.register_buffer("drawn", torch.zeros(112, 2))

    def collate(self, items):
        return torch.cat(items)

    def loss(self, tokens):
        noisy = nn.functional.dropout(tokens, 0.3) + torch.randn_like(tokens)
        return tl.Loss((noisy @ self.weight).square().mean(), weight=len(tokens), notes=noisy)

    def after_step(self, notes):
        self.drawn.copy_(torch.cat(notes))

    def optimizers(self, lr):
        return torch.optim.SGD(self.parameters(), lr)


@pytest.mark.parametrize("processes", [1, 2])
def test_sequences_of_11_and_101_tokens_give_the_whole_batch_gradient(tmp_path, processes):
    recipe, rows = Tokens(), [torch.full((11, 2), 3.0), torch.ones(101, 2)]
    run = tl.fit(recipe, rows, out=tmp_path, steps=1, batch_size=2, micro_batch=1, lr=1, processes=processes)
    start = Tokens().weight
    whole = (recipe.drawn @ start).square().mean()
    (gradient,) = torch.autograd.grad(whole, start)
    torch.testing.assert_close(start - recipe.weight, gradient)
    assert run.history.loc[1, ["train/loss", "train/grad_norm"]].tolist() == pytest.approx(
        [whole.item(), gradient.norm().item()]
    )


class Census(Denoiser):
    def loss(self, batch):
        return super().loss(batch[:, None].float().expand(-1, 4))

    def evaluate(self, batch):
        return {f"share of {item}": (batch == item).double().mean() for item in range(21)}

    def previews(self, batch):
        return {}


def test_validation_on_21_items_over_two_ranks_counts_each_once(tmp_path):
    run = tl.fit(Census(), range(8), range(21), out=tmp_path, steps=1, batch_size=8, processes=2)
    assert [run.history.loc[1, f"valid/share of {item}"] for item in range(21)] == pytest.approx([1 / 21] * 21)


def test_validation_noise_is_fixed_and_averages_are_scored(tmp_path):
    history = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path, steps=3, lr=0, valid_every=1, ema=0.9).history
    assert history["valid/loss"].nunique() == 1 and history["train/loss"].nunique() == 3
    assert history["valid/ema0.9/loss"].equals(history["valid/loss"])


def test_averages_follow_their_definition(tmp_path):
    run = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path / "a", steps=5, lr=0.1, ema=0.7, save_every=1, keep=9)
    expected = Denoiser().net[0].weight.detach()
    for step in range(1, 6):
        expected = 0.7 * expected + 0.3 * run.weights(step)["net.0.weight"]
    averaged = run.load(ema=0.7, into=Denoiser())
    torch.testing.assert_close(averaged.net[0].weight, expected)
    rescored = tl.fit(averaged, Points(), Points(21), out=tmp_path / "b", steps=1, lr=0)
    assert rescored.history["valid/loss"][1] == run.history["valid/ema0.7/loss"][5] != run.history["valid/loss"][5]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_resumes_exactly_and_stays_near_fp32(unbroken, tmp_path, monkeypatch, precision):
    settings = SETTINGS | {"precision": precision}
    whole = tl.fit(Denoiser(), Points(), Points(21), out=tmp_path / "a", **settings)
    fit_until(7, monkeypatch, Denoiser(), Points(), Points(21), out=tmp_path / "b", **settings)
    assert_same_run(tl.fit(Denoiser(), Points(), Points(21), out=tmp_path / "b", **settings), whole)
    assert 0 < abs(whole.history["valid/loss"][24] - unbroken.history["valid/loss"][24]) < 0.05


def test_what_validation_writes_to_a_buffer_does_not_reach_training(tmp_path):
    class Counting(Denoiser):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def loss(self, batch):
            self.calls += 1
            return super().loss(batch)

    assert tl.fit(Counting(), Points(), Points(9), out=tmp_path, steps=4, valid_every=1).weights()["calls"] == 4
