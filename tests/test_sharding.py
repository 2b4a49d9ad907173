"""`shard=True`: the same training, checkpoints in parts, and no rank that needs the whole model."""

import errno
import shutil
import weakref

import pytest
import torch
from torch import nn
from toys import Denoiser, Points, assert_close_weights, assert_identical, checkpoint, fit_until

import trainlab as tl
from trainlab.blocks.muon import Muon, hidden_matrices
from trainlab.engine.store import writer
from trainlab.engine.store.weights import load_state


class Deep(Denoiser):
    """Blocks to shard, with tied weights, a scalar, a frozen helper, and a sampler that ranks run unequally often."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 4)) for _ in range(3))
        self.blocks[2][0].weight = self.blocks[1][0].weight
        self.gain, self.teacher = nn.Parameter(torch.tensor(0.5)), nn.Linear(4, 4)
        self.register_buffer("held", torch.zeros(()))

    def frozen_modules(self):
        return [self.teacher]

    def loss(self, batch):
        for block in self.blocks:
            batch = batch + self.gain * block(batch)
        return super().loss(self.teacher(batch))

    def after_step(self, notes):
        state = self.blocks[0][0].weight
        self.held.fill_(getattr(state, "_local_tensor", state).numel())
        super().after_step(notes)

    def evaluate(self, batch):
        return {"far": sum(self.blocks[0](batch).mean() for _ in range(1 + tl.progress().offset))}


class DeepWithMuon(Deep):
    def optimizers(self, lr):
        return Muon([p for p in self.parameters() if p.requires_grad], lr, hidden_matrices(self), weight_decay=0.1)


def deep(recipe=Deep):
    return recipe(), Points(), Points(21)


def test_muon_makes_the_same_updates_on_shards_and_across_resumes(tmp_path, monkeypatch):
    settings = dict(steps=9, batch_size=12, micro_batch=2, lr=0.01, schedule="hold")
    plain, out = tl.fit(*deep(DeepWithMuon), out=tmp_path / "plain", **settings), tmp_path / "mixed"
    fit_until(3, monkeypatch, *deep(DeepWithMuon), out=out, **settings)
    fit_until(6, monkeypatch, *deep(DeepWithMuon), out=out, processes=2, shard=True, **settings)
    assert_close_weights(tl.fit(*deep(DeepWithMuon), out=out, **settings), plain)


def test_a_sharded_run_equals_a_plain_one_and_each_resumes_the_other(tmp_path, monkeypatch):
    settings = dict(steps=12, batch_size=12, micro_batch=2, lr=0.01, clip=0.5, ema=0.5, ema_snapshots=4, valid_every=3)
    plain, out = tl.fit(*deep(), out=tmp_path / "plain", **settings), tmp_path / "mixed"
    fit_until(4, monkeypatch, *deep(), out=out, **settings)
    assert fit_until(8, monkeypatch, *deep(), out=out, processes=3, shard=True, **settings).weights()["held"] == 12
    mixed = tl.fit(*deep(), out=out, **settings)
    ours, theirs = checkpoint(mixed), checkpoint(plain)
    torch.testing.assert_close(*(files.pop("optimizers")["main"]["state"] for files in (ours, theirs)))
    torch.testing.assert_close(ours, theirs)
    assert_close_weights(mixed, plain, ema_length=0.07)
    assert (mixed.history - plain.history).drop(columns="speed/examples_per_second").abs().max().max() < 1e-4


def test_the_image_recipe_shards(tmp_path):
    from trainlab.recipes.image.commands import experiment

    runs = []
    for shard in (False, True):
        torch.manual_seed(0)
        setup = experiment(embedder="random", synthetic_pairs=16, sample_steps=1, checkpointing=True, dropout=0)
        sizes = dict(steps=3, batch_size=4, micro_batch=4 - 2 * shard, processes=1 + shard)
        runs.append(setup.fit(out=tmp_path / str(shard), shard=shard, **sizes))
    for name in ("train/loss", "train/grad_norm"):
        assert runs[1].history[name].tolist() == pytest.approx(runs[0].history[name].tolist(), rel=1e-3)
    assert runs[1].load().contrast.shape == () and runs[1].previews()


@pytest.mark.parametrize(
    "more, said", [(dict(micro_batch=11), "same number"), (dict(micro_batch="auto"), "as a number")]
)
def test_what_sharding_cannot_do_is_refused(tmp_path, more, said):
    with pytest.raises(ValueError, match=said):
        tl.fit(*deep(), out=tmp_path, steps=1, processes=2, shard=True, **more)


class Mixed(Denoiser):
    """Layers that cannot be gathered in half precision, and one that runs outside autocast."""

    def __init__(self):
        super().__init__()
        self.codes, self.head = nn.Embedding(3, 4), nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4)) for _ in "ab")
        self.blocks[0][0].register_forward_pre_hook(self.note)

    @staticmethod
    def note(layer, inputs):
        tl.progress().shared["bytes"] = layer.weight.element_size()

    def loss(self, batch):
        batch = batch + self.codes((batch[:, 0] > 0).long())
        for block in self.blocks:
            batch = batch + block(batch)
        with torch.autocast("cpu", enabled=False):
            batch = self.head(batch.float())
        return tl.Loss(super().loss(batch).value, logs=tl.progress().shared)


def test_matrices_are_gathered_in_the_training_precision(tmp_path, monkeypatch):
    settings = dict(steps=4, batch_size=16, processes=2, precision="bf16")
    plain = tl.fit(Mixed(), Points(), out=tmp_path / "plain", **settings)
    with pytest.warns(UserWarning, match="head runs outside autocast"):
        fit_until(2, monkeypatch, Mixed(), Points(), out=tmp_path / "sharded", shard=True, **settings)
        sharded = tl.fit(Mixed(), Points(), out=tmp_path / "sharded", shard=True, **settings)
    assert (plain.latest["train/bytes"], sharded.latest["train/bytes"]) == (4, 2) and len(set(sharded.warnings)) == 1
    assert {value.dtype for value in sharded.weights().values()} == {torch.float32, torch.int64}
    assert sharded.history["train/loss"].tolist() == pytest.approx(plain.history["train/loss"].tolist(), rel=0.02)


class Tall(Denoiser):
    """It reports how many of its twelve matrices are in memory at once, and reaches them in several ways."""

    def __init__(self):
        super().__init__()
        del self.net
        self.blocks = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(12))

    def loss(self, batch):
        for block in self.blocks:
            batch = batch + block(batch).tanh()
        return batch.square().mean()

    def evaluate(self, batch):
        seen = [weakref.ref(block.weight) for block in self.blocks]
        held = sum(one() is not None for one in seen)
        norm = sum(parameter.norm() for parameter in self.parameters())
        return {"held": held, "norm": norm, "of a copy": tl.private_copy(self).loss(batch)}

    def previews(self, batch):
        return {"last": tl.Text(f"{(batch @ self.blocks[-1].weight).sum():.3f}")}


def test_validation_fetches_weights_one_by_one_and_each_rank_saves_its_own_rows(tmp_path):
    settings = dict(steps=3, batch_size=12, micro_batch=4, ema=0.5, preview_ema=0.5)
    plain = tl.fit(Tall(), Points(), Points(5), out=tmp_path / "plain", **settings)  # one rank will have no batch
    sharded = tl.fit(Tall(), Points(), Points(5), out=tmp_path / "sharded", processes=3, shard=True, **settings)
    ours, theirs = ({k: v for k, v in run.latest.items() if k.startswith("valid")} for run in (sharded, plain))
    for name in ("valid/held", "valid/ema0.5/held"):
        assert ours.pop(name) <= 6 and theirs.pop(name) == 12
    assert ours == pytest.approx(theirs, rel=1e-4) and not sharded.warnings
    assert sharded.previews()[0].path.read_text() == plain.previews()[0].path.read_text()

    folder = sharded.path / "checkpoints/step-3"
    assert [len(load_state(folder / f"weights.rank-{n}.safetensors")["blocks.0.weight"]) for n in range(3)] == [2, 2, 0]
    assert_identical(tl.load(sharded.export(tmp_path / "export"), into=Tall()).state_dict(), sharded.weights())
    shutil.copy(folder / "weights.safetensors", tmp_path)
    with pytest.raises(FileNotFoundError, match="rank-0.safetensors is missing"):
        tl.fit(Tall(), Points(), out=tmp_path / "other", steps=1, init_from=tmp_path / "weights.safetensors")


def adapted():
    recipe = Tall()
    recipe.blocks[:10].requires_grad_(False)
    return recipe, Points()


def test_other_ranks_resume_exactly_pass_over_a_damaged_part_and_store_a_base_once(tmp_path, monkeypatch):
    settings = dict(steps=6, batch_size=12, micro_batch=2, save_every=2, shard=True, ema=0.5)
    run = fit_until(4, monkeypatch, *adapted(), out=tmp_path / "run", processes=3, **settings)
    (run.path / "checkpoints/step-4/optimizers.rank-1.safetensors").write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="rank-1.safetensors is damaged"):
        tl.fit(*adapted(), out=run.path, processes=2, **settings)
    assert_close_weights(run, tl.fit(*adapted(), out=tmp_path / "plain", **settings), ema=0.5)
    assert len(run.warnings) == 1 and len(list(run.path.glob("checkpoints/base-*"))) == 1
    assert len(load_state(run.export(tmp_path / "export", trained_only=True) / "model.safetensors")) == 2


def test_a_rank_without_room_costs_one_checkpoint_and_not_the_run(tmp_path):
    class Cramped(tl.Callback):
        def on_start(self, training):
            save, failures = writer.save_state, [2, 4, 4] * training.rank

            def save_unless_full(state, path):
                if (step := tl.progress().step) in failures:
                    failures.remove(step)
                    raise OSError(errno.ENOSPC, "No space left on device")
                save(state, path)

            writer.save_state = save_unless_full

    settings = dict(steps=4, save_every=1, keep=9, processes=2, shard=True, callbacks=[Cramped()])
    with pytest.warns(UserWarning, match="disk is full"):
        run = tl.fit(Tall(), Points(), out=tmp_path, **settings)
    assert sorted(file.name for file in run.directory.checkpoints.iterdir()) == ["step-1", "step-3", "step-4"]


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Hooked(Tall):
    """A hook that knows the recipe itself, state outside its tensors, a clipped weight, and one that thaws."""

    def __init__(self):
        super().__init__()
        self.counter, self.features = Counter(), []
        self.blocks[0].requires_grad_(False)
        self.blocks[3].register_forward_hook(lambda _, __, output: self.features.append(output))

    def loss(self, batch):
        loss = super().loss(batch) + self.features.pop().abs().mean()
        return loss * (1 + self.counter.count)

    def after_step(self, notes):
        self.counter.count += 1
        self.blocks[0].requires_grad_(True)
        self.blocks[1].weight.data = self.blocks[1].weight.data.clamp(-0.2, 0.2)
        super().after_step(notes)

    evaluate = tl.Recipe.evaluate


@pytest.mark.filterwarnings("ignore:On the same examples")  # the probe cannot wind the counter on
def test_the_recipe_itself_is_sharded_so_its_hooks_and_attributes_hold(tmp_path, monkeypatch):
    settings = dict(steps=6, batch_size=8, micro_batch=4, lr=0.01, valid_every=3)
    plain = tl.fit(Hooked(), Points(), Points(8), out=tmp_path / "plain", **settings)
    settings |= dict(out=tmp_path / "sharded", processes=2, shard=True)
    fit_until(3, monkeypatch, Hooked(), Points(), Points(8), **settings)
    sharded = tl.fit(Hooked(), Points(), Points(8), **settings)
    assert_close_weights(sharded, plain)
    assert sharded.latest["valid/loss"] == pytest.approx(plain.latest["valid/loss"], rel=1e-4)
    assert all(text.startswith("On the same examples") for text in sharded.warnings)


def test_what_would_see_or_change_only_one_shard_is_refused(tmp_path):
    class Meddling(tl.Callback):
        def after_step(self, training):
            weight = training.recipe.blocks[0].weight
            for mistake in (lambda: weight.norm().item(), lambda: weight[3].zero_(), lambda: weight.__setitem__(3, 0)):
                with pytest.raises(RuntimeError, match="With shard=True"):
                    mistake()
            training.log({"norm": weight.norm().full_tensor()})
            if training.step == 2:
                weight + torch.ones(4, 4)

    with pytest.raises(tl.RunFailed, match="whole only while the loss calls that block"):
        tl.fit(Tall(), Points(), out=tmp_path, steps=2, save_every=1, processes=2, shard=True, callbacks=[Meddling()])
    run = tl.Run(tmp_path)
    assert run.history["norm"][1] == pytest.approx(run.weights(1)["blocks.0.weight"].norm().item())


class Clipping(Tall):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(4, 4)

    def loss(self, batch):
        self.critic.weight.data.clamp_(-0.01, 0.01)
        return super().loss(self.critic(batch))


class Renormalising(Tall):
    def __init__(self):
        super().__init__()
        self.codes = nn.ModuleList([nn.Embedding(2, 4, max_norm=0.1)])

    def loss(self, batch):
        return super().loss(batch + self.codes[0]((batch[:, 0] > 0).long()))


@pytest.mark.parametrize(
    "recipe, precision, name", [(Clipping, "bf16", "critic.weight"), (Renormalising, "fp32", "codes.0.weight")]
)
def test_a_loss_that_writes_to_a_gathered_weight_is_refused(tmp_path, recipe, precision, name):
    with pytest.raises(tl.RunFailed, match=f"has written to the parameter {name}"):
        tl.fit(recipe(), Points(), out=tmp_path, steps=2, processes=2, shard=True, precision=precision)
