"""What trains in a plain loop trains here to the same weights, or is refused with the remedy."""

import copy
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import traits
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Denoiser, Points, assert_close_weights, assert_identical, assert_same_run, fit_until, snapshot
from traits import Traits, plain_loop

import trainlab as tl
from trainlab.engine.launch.supervisor import reserve_port
from trainlab.engine.session import check as checking

DRAWS = 40
pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def assert_like_a_plain_loop(run, drawn):
    """In bfloat16, a last bit in a master can round a weight the other way."""
    tolerance = dict(rtol=0, atol=2e-3 if drawn.dtype == torch.bfloat16 else 2e-6, check_dtype=False)
    weights, averages = plain_loop(drawn)
    torch.testing.assert_close(run.weights(), dict(weights), **tolerance, msg=lambda text: f"{drawn}\n{text}")
    found = run.weights(ema=traits.EMA)
    torch.testing.assert_close({name: found[name] for name in averages}, averages, **tolerance)


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_drawn_recipe_trains_as_in_a_plain_loop_and_resumes_exactly(seed, tmp_path):
    class Pause(tl.Callback):
        def after_step(self, training):
            if training.step == drawn.stop and (tmp_path / "pause").exists():
                tl.Run(tmp_path / "broken").stop()

    drawn = Traits.draw(seed)
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "None of the inputs")
        whole = traits.fit(drawn, tmp_path / "whole", callbacks=[Pause()])
        (tmp_path / "pause").touch()
        assert traits.fit(drawn, tmp_path / "broken", callbacks=[Pause()]).step == drawn.stop
        resumed = traits.fit(drawn, tmp_path / "broken", callbacks=[Pause()])
    assert_like_a_plain_loop(whole, drawn)
    for ema in (None, traits.EMA):
        assert_identical(resumed.weights(ema=ema), whole.weights(ema=ema))


def on_two_processes(script, *arguments):
    with reserve_port() as holder:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={holder.getsockname()[1]}"]
        words = [sys.executable, *launcher, script, *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_drawn_recipes_train_alike_on_two_processes(tmp_path):
    on_two_processes(traits.__file__, tmp_path, DRAWS)
    for seed in range(DRAWS):
        assert_like_a_plain_loop(tl.Run(tmp_path / str(seed)), Traits.draw(seed))


class Wide(tl.Recipe):
    """Large enough for several buckets. One layer is used by a single rank now and then, and one is used twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.small, self.rare = nn.Linear(4, 4).double(), nn.Linear(4, 4)
        self.large = nn.Parameter(torch.randn(7_000_000))

    def loss(self, x):
        place, x = tl.progress(), self.small(x.double()).float()
        if place.step == 5 and place.offset:
            x = self.rare(x)
        if place.step >= 9:
            x = checkpoint(lambda x: x * self.large[:4], x, use_reentrant=True)
        return (x - self.large[4:8]).square().mean()

    def optimizers(self, lr):
        return torch.optim.SGD(self.parameters(), lr, weight_decay=0.1)


def test_sending_gradients_early_never_changes_them(tmp_path):
    settings = dict(steps=11, batch_size=4, micro_batch=2, lr=0.1, save_every=99)
    assert_close_weights(*(tl.fit(Wide(), Points(), out=tmp_path / str(n), processes=n, **settings) for n in (1, 2)))


class Filling(Denoiser):
    """Each rank fills its queue from its own examples, in the loss, under a weight norm."""

    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.net[0])
        self.register_buffer("queue", None)

    def loss(self, batch):
        self.queue = batch if self.queue is None else torch.cat([self.queue, batch])
        return super().loss(batch - self.queue.mean(0))


def test_buffers_that_grow_unequally_follow_the_first_rank_and_load_anywhere(tmp_path):
    recipe = Filling()
    run = tl.fit(recipe, Points(), Points(9), out=tmp_path / "a", steps=3, batch_size=5, processes=2)
    assert len(recipe.queue) == len(run.load(into=Filling()).queue) == 3 * 3
    (other := Filling()).queue = torch.ones(2, 4)
    assert len(tl.load(run.export(tmp_path / "export"), into=other).queue) == 9
    assert len(tl.fit(recipe, Points(), Points(9), out=tmp_path / "a", steps=4, batch_size=5).weights()["queue"]) == 14


def test_ranks_that_drift_apart_end_the_run_with_the_tensors_name(tmp_path):
    class Lopsided(tl.Callback):
        def after_step(self, training):
            training.recipe.net[3].bias[1] += 1e-6 * training.rank * (training.step == 3)

    with pytest.raises(tl.RunFailed, match="step 4, net.3.bias differs between rank 0 and rank 1"):
        tl.fit(Denoiser(), Points(), out=tmp_path, steps=6, save_every=2, processes=2, callbacks=[Lopsided()])
    assert tl.Run(tmp_path).checkpoints == [2]


class Thawed(Denoiser):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def loss(self, batch):
        self.net[0].requires_grad_(tl.progress().step > 5)
        return super().loss(batch)


def test_a_layer_that_is_thawed_late_has_a_post_hoc_average(tmp_path):
    class Dormant(Denoiser):
        def loss(self, batch):
            self.net[0].requires_grad_(tl.progress().step > 5)
            return super().loss(batch)

    late, always = (
        tl.fit(kind(), Points(), out=tmp_path / kind.__name__, steps=9, ema_snapshots=2) for kind in (Thawed, Dormant)
    )
    assert_close_weights(late, always, ema_length=0.2)


def test_a_group_that_is_added_to_the_optimiser_trains_and_resumes(tmp_path, monkeypatch):
    class Adding(Denoiser):
        def __init__(self):
            super().__init__()
            self.net[0].requires_grad_(False)

        def optimizers(self, lr):
            self.adam = torch.optim.Adam(self.net[3].parameters(), lr)
            return self.adam

        def after_step(self, notes):
            if tl.progress().step == 2:
                self.adam.add_param_group({"params": list(self.net[0].requires_grad_().parameters()), "lr": 0.1})
            super().after_step(notes)

    settings = dict(steps=6, schedule="linear", ema=0.5)
    fit_until(4, monkeypatch, Adding(), Points(), out=tmp_path / "a", **settings)
    resumed, whole = (tl.fit(Adding(), Points(), out=tmp_path / name, **settings) for name in "ab")
    assert_same_run(resumed, whole)
    assert (whole.weights()["net.0.bias"] - Adding().net[0].bias).abs().max() > 0.05 and not whole.warnings


def test_a_rate_that_is_set_by_hand_holds_across_a_resume(tmp_path, monkeypatch):
    class ByHand(Denoiser):
        def optimizers(self, lr):
            self.sgd = torch.optim.SGD(self.parameters(), lr)
            return self.sgd

        def after_step(self, notes):
            self.sgd.param_groups[0]["lr"] *= 0.5
            super().after_step(notes)

    fit_until(2, monkeypatch, ByHand(), Points(), out=tmp_path / "a", steps=4, lr=0.8)
    run = tl.fit(ByHand(), Points(), out=tmp_path / "a", steps=4, lr=0.8)
    assert run.history["train/lr"].tolist() == [0.8, 0.4, 0.2, 0.1]
    with pytest.warns(UserWarning, match="multiplies that rate again"):
        tl.fit(ByHand(), Points(), out=tmp_path / "b", steps=4, warmup=3)


def test_a_mode_that_a_callback_switched_once_survives_a_resume(tmp_path, monkeypatch):
    class NoMoreDropout(tl.Callback):
        def after_step(self, training):
            if training.step == 2:
                training.recipe.net[2].eval()

    settings = dict(steps=6, callbacks=[NoMoreDropout()])
    fit_until(4, monkeypatch, Denoiser(), Points(), out=tmp_path / "a", **settings)
    assert_same_run(*(tl.fit(Denoiser(), Points(), out=tmp_path / name, **settings) for name in "ab"))


def test_a_teacher_that_moves_in_the_loss_resumes_exactly_and_validation_leaves_it_alone(tmp_path, monkeypatch):
    class Momentum(Denoiser):
        def __init__(self):
            super().__init__()
            self.teacher, self.twin = copy.deepcopy(self.net), copy.deepcopy(self.net).requires_grad_(False)

        def frozen_modules(self):
            return [self.teacher]

        def loss(self, batch):
            for follower in (self.teacher, self.twin):
                for theirs, ours in zip(follower.parameters(), self.net.parameters(), strict=True):
                    theirs.data = 0.9 * theirs.data + 0.1 * ours.data
            return (self.net(batch) - self.teacher(batch).flip(0) - self.twin(batch).flip(1)).square().mean()

    fit_until(3, monkeypatch, Momentum(), Points(), Points(9), out=tmp_path / "a", steps=6, lr=0.1, valid_every=1)
    resumed = tl.fit(Momentum(), Points(), Points(9), out=tmp_path / "a", steps=6, lr=0.1, valid_every=1)
    assert_identical(resumed.weights(), tl.fit(Momentum(), Points(), out=tmp_path / "b", steps=6, lr=0.1).weights())


def test_a_pretrained_model_in_bfloat16_moves_as_it_does_in_float32(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).bfloat16().save_pretrained(tmp_path / "gpt")

    class FineTuned(tl.Recipe):
        def __init__(self, dtype):
            super().__init__()
            self.gpt = GPT2LMHeadModel.from_pretrained(tmp_path / "gpt").to(dtype)

        def loss(self, tokens):
            assert self.gpt.transformer.drop.training
            return self.gpt(tokens, labels=tokens).loss

    def movement(dtype):
        recipe, tokens = FineTuned(dtype), torch.arange(8).repeat(4, 1)
        for steps in (20, 40):
            run = tl.fit(recipe, tokens, out=tmp_path / str(dtype), steps=steps, batch_size=4, lr=2e-5)
        assert recipe.gpt.dtype == dtype and not run.warnings
        return (run.weights()["gpt.transformer.ln_f.weight"] - 1).abs().mean().item()

    assert (
        movement(torch.bfloat16) == pytest.approx(movement(torch.float32), rel=0.1) and movement(torch.float32) > 1e-4
    )


def test_monais_transforms_draw_anew_in_every_worker_and_alike_in_any(tmp_path):
    from monai.data import Dataset
    from monai.transforms import Compose, RandScaleIntensity, ToTensor

    class Noting(Denoiser):
        def loss(self, batch):
            return tl.Loss(super().loss(batch).value, logs={"scale": batch.mean()})

    def scales(workers):
        transform = Compose([RandScaleIntensity(0.5, prob=1), ToTensor(track_meta=False)]).set_random_state(1)
        data = Dataset([np.ones(4, np.float32)] * 8, transform)
        run = tl.fit(Noting(), data, out=tmp_path / str(workers), steps=6, batch_size=2, workers=workers)
        return run.history["train/scale"].tolist()

    assert scales(2) == (alone := scales(0)) and len(set(alone)) == 6


class Clashing(Denoiser):
    def loss(self, batch):
        return tl.Loss(super().loss(batch).value, logs={"error": 1.0, "lr": 7.0})

    def evaluate(self, batch):
        return {"error": 3.0}


def test_metrics_of_one_name_are_kept_apart(tmp_path):
    with pytest.warns(UserWarning, match="Two metrics are called"):
        latest = tl.fit(Clashing(), Points(), Points(9), out=tmp_path, steps=1, lr=0.5).latest
    assert [latest[name] for name in ("valid/error", "valid/error_", "train/lr", "train/lr_")] == [3, 1, 0.5, 7]


def test_a_gradient_penalty_is_validated_and_changes_no_training(tmp_path):
    class Penalised(Denoiser):
        def loss(self, batch):
            (slope,) = torch.autograd.grad(self.net(x := batch.clone().requires_grad_()).sum(), x, create_graph=True)
            return (slope.norm(dim=1) - 1).square().mean()

    run = tl.fit(Penalised(), Points(), Points(9), out=tmp_path / "a", steps=4, valid_every=1)
    assert_identical(run.weights(), tl.fit(Penalised(), Points(), out=tmp_path / "b", steps=4).weights())
    assert run.history["valid/loss"].is_monotonic_decreasing


def with_optimizers(make):
    return type("Optimised", (Denoiser,), {"optimizers": make})()


def dropping_its_scheduler(self, lr):
    torch.optim.lr_scheduler.LambdaLR(adam := torch.optim.Adam(self.parameters(), lr), lambda step: step / 10)
    return adam


def with_a_graph():
    (recipe := Denoiser()).register_buffer("graph", torch.eye(4).to_sparse())
    return recipe


class OwnNoise(Denoiser):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()

    def loss(self, batch):
        return super().loss(batch + 0.01 * torch.rand((), generator=self.generator))


REFUSED = {
    "needs no closure": lambda: with_optimizers(lambda self, lr: torch.optim.LBFGS(self.parameters())),
    r"Phase\(optimizer, scheduler": lambda: with_optimizers(dropping_its_scheduler),
    "graph is sparse.*persistent=False": with_a_graph,
}
WARNED = {"Two metrics": Clashing, "recipe.generator is a random generator": OwnNoise}


@pytest.mark.parametrize("said", REFUSED)
def test_what_cannot_work_is_refused_before_anything_is_touched(said, tmp_path):
    tl.fit(Denoiser(), Points(), out=tmp_path, steps=1)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=said):
        tl.fit(REFUSED[said](), Points(), out=tmp_path, steps=1, overwrite=True, processes=2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("said", [*REFUSED, *WARNED])
def test_check_foresees_refusals_and_warnings(said, monkeypatch):
    monkeypatch.setattr(checking, "_sending", lambda *_: lambda: "not tried")
    findings = tl.check((REFUSED | WARNED)[said](), Points(), seconds=0.1)
    assert re.search(said, " ".join(findings.problems.values()))


def test_check_passes_a_thawed_layer_and_a_moving_teacher_and_leaves_the_teacher_alone(monkeypatch):
    class Distilling(Thawed):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(16, 4)

        def frozen_modules(self):
            return [self.teacher]

        def loss(self, batch):
            return super().loss(batch).value + (self.teacher.bias - self.net[3].bias).square().mean()

        def after_step(self, notes):
            self.teacher.bias.lerp_(self.net[3].bias, 0.1)

    monkeypatch.setattr(checking, "_sending", lambda *_: lambda: "not tried")
    assert tl.check(recipe := Distilling(), Points(), seconds=0.1).problems.keys() <= {"overfitting"}
    assert torch.equal(recipe.teacher.bias, Distilling().teacher.bias)


def test_an_optimiser_and_a_scheduler_from_init_serve_a_second_call(tmp_path, monkeypatch):
    class Equipped(Denoiser):
        def __init__(self):
            super().__init__()
            self.adam = torch.optim.Adam(self.parameters(), 0.1)
            self.decay = torch.optim.lr_scheduler.ExponentialLR(self.adam, 0.5)

        def optimizers(self, lr):
            return self.adam

        def after_step(self, notes):
            self.decay.step()
            super().after_step(notes)

    settings, recipe = dict(steps=6, schedule="linear"), Equipped()
    whole = tl.fit(Equipped(), Points(), out=tmp_path / "whole", **settings)
    fit_until(3, monkeypatch, recipe, Points(), out=tmp_path / "a", **settings)
    for overwrite in (False, True):
        assert_same_run(tl.fit(recipe, Points(), out=tmp_path / "a", overwrite=overwrite, **settings), whole)


def test_a_second_optimiser_and_an_average_that_the_recipe_holds_resume_exactly(tmp_path, monkeypatch):
    from diffusers import EMAModel

    class Holding(Denoiser):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()), requires_grad=False)
            self.adam, self.average = torch.optim.Adam([self.temperature], 0.1), EMAModel(self.net.parameters())

        def loss(self, batch):
            return super().loss(batch * self.temperature)

        def optimizers(self, lr):
            return torch.optim.SGD(self.net.parameters(), lr)

        def after_step(self, notes):
            self.temperature.grad = self.temperature**3
            self.adam.step(), self.adam.zero_grad(), self.average.step(self.net.parameters())
            super().after_step(notes)

    fit_until(3, monkeypatch, Holding(), Points(), out=tmp_path / "a", steps=6)
    recipes = {name: Holding() for name in "ab"}
    runs = [tl.fit(recipe, Points(), out=tmp_path / name, steps=6) for name, recipe in recipes.items()]
    assert_identical(*(run.weights() for run in runs))
    torch.testing.assert_close(*(recipe.average.state_dict() for recipe in recipes.values()), rtol=0, atol=0)
