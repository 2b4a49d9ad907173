"""Training a small part of a large model: what is stored once, and that all of it comes back."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from test_loaders import StopAt
from torch import nn
from toys import assert_same_run

import trainlab as tl

DATA = torch.randn(16, 200, generator=torch.Generator().manual_seed(0))
BODY = 4 * 200 * 200  # bytes


class Adapted(tl.Recipe):
    """A frozen body whose weight is used twice, and a small head."""

    def __init__(self, seed=0, frozen=True):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.again, self.head = nn.Linear(200, 200), nn.Linear(200, 200, bias=False), nn.Linear(200, 1)
        self.again.weight = self.body.weight
        self.body.requires_grad_(not frozen)

    def loss(self, batch):
        return (self.head(self.again(self.body(batch).tanh())) - 1).square().mean()


def fit(recipe, out, **more):
    return tl.fit(recipe, DATA, out=out, **dict(steps=6, batch_size=4, save_every=2, ema=(0.5, 0.9)) | more)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


class HeadOnly(Adapted):
    def optimizers(self, lr):
        return torch.optim.SGD(self.head.parameters(), lr)


class Freeze(tl.Callback):
    def on_start(self, training):
        training.recipe.body.requires_grad_(False)


@pytest.mark.parametrize(
    "build, more, copies",
    [
        (Adapted, {}, 1),
        (lambda: HeadOnly(frozen=False), {}, 2),  # the second is among the initial weights
        (lambda: Adapted(frozen=False), {"callbacks": [Freeze()]}, 2),
    ],
)
def test_what_never_trains_is_stored_once(build, more, copies, tmp_path):
    fit(build(), tmp_path, steps=4, **more)
    run = fit(recipe := build(), tmp_path, **more)
    assert len(run.checkpoints) >= 3 and size_of(tmp_path) < (copies + 0.3) * BODY
    torch.testing.assert_close(run.weights(), recipe.state_dict(), rtol=0, atol=0)
    assert torch.equal(run.load(2, ema=0.5, into=Adapted(seed=1)).again.weight, Adapted().body.weight)


def test_tied_weights_are_stored_once(tmp_path):
    run = fit(Adapted(frozen=False), tmp_path / "run")
    for file in (run.path / "checkpoints/step-6/ema0.5.safetensors", run.export(tmp_path / "x") / "model.safetensors"):
        assert file.stat().st_size < 1.1 * BODY
    assert not list(run.path.glob("checkpoints/base*"))
    save_file(run.weights(), tmp_path / "copy.safetensors")  # which refuses tensors that share their memory
    loaded = tl.load(tmp_path / "x", into=Adapted(seed=1))
    assert loaded.again.weight is loaded.body.weight and torch.equal(loaded.body.weight, run.weights()["again.weight"])


class Late(tl.Callback):
    """Trains the body in step 3 alone, or changes the places of two of its values then."""

    def __init__(self, by_hand):
        self.by_hand = by_hand

    def before_step(self, training):
        if not self.by_hand:
            training.recipe.body.requires_grad_(training.step == 3)
        elif training.step == 3:
            training.recipe.body.weight.data[0, :2] = training.recipe.body.weight[0, :2].flip(0)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.filterwarnings("ignore:The run had left", "ignore:.*differs from the checkpoint's")
def test_a_weight_that_changes_later_is_kept(by_hand, tmp_path):
    unbroken = fit(recipe := Adapted(), tmp_path / "a", callbacks=[Late(by_hand)])
    assert torch.equal(unbroken.weights(2)["body.weight"], Adapted().body.weight)
    assert torch.equal(unbroken.weights()["again.weight"], recipe.body.weight)
    assert not torch.equal(recipe.body.weight, Adapted().body.weight)

    fit(Adapted(), tmp_path / "b", callbacks=[Late(by_hand), StopAt(4, tmp_path / "b")])
    assert_same_run(resumed := fit(Adapted(), tmp_path / "b", callbacks=[Late(by_hand)]), unbroken)
    loaded = tl.load(resumed.export(tmp_path / "small", trained_only=True), into=Adapted())
    torch.testing.assert_close(loaded.state_dict(), recipe.state_dict(), rtol=0, atol=0)


def test_exports_and_forks_stand_alone(tmp_path):
    run = fit(Adapted(), tmp_path / "run")
    expected, replay = run.weights(ema=0.5), run.replay(1)
    assert replay.loss == pytest.approx(replay.logged)
    whole, small = (run.export(tmp_path / str(only), ema=0.5, trained_only=only) for only in (False, True))
    fork, started = run.fork(tmp_path / "fork", 4), Adapted(seed=1)
    fit(started, tmp_path / "started", init_from=run.path / "checkpoints/step-6/weights.safetensors", steps=1)
    shutil.rmtree(run.path)

    assert torch.equal(started.body.weight, expected["body.weight"])
    for weights in (
        tl.load(whole, into=Adapted(seed=1)),
        tl.load(small, into=Adapted()),
        fork.load(ema=0.5, into=Adapted(1)),
    ):
        torch.testing.assert_close(weights.state_dict(), expected, rtol=0, atol=0)
    with safe_open(small / "model.safetensors", "pt") as file:
        assert sorted(file.keys()) == ["head.bias", "head.weight"]
    with pytest.raises(ValueError, match="only the weights that were trained.*body.weight"):
        tl.load(small, into=Adapted(seed=1))
    with pytest.warns(UserWarning, match="another precision"):
        tl.load(small, into=Adapted(seed=1).bfloat16())


def with_lora():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(nn.Sequential(nn.Linear(200, 2)), peft.LoraConfig(r=2, target_modules=["0"]))


def squared(model, batch):
    return model(batch).square().mean()


@pytest.mark.parametrize("call", ["validate", "again", "further", "init_from"])
def test_weights_are_not_loaded_under_a_merged_adapter(call, tmp_path):
    def train(**more):
        return tl.fit(model, DATA, DATA, **dict(loss=squared, out=tmp_path / "run", steps=9) | more)

    model = with_lora()
    run = train()
    calls = {
        "validate": lambda: run.validate(DATA),
        "again": lambda: train(allow_changes=True),
        "further": lambda: train(steps=12, allow_changes=True),
        "init_from": lambda: train(out=tmp_path / "next", init_from=run.path),
    }
    model.merge_adapter()
    with pytest.raises(ValueError, match="merged into its base.*unmerge_adapter"):
        calls[call]()
    assert squared(model, DATA).item() == pytest.approx(run.latest["valid/loss"])
    model.unmerge_adapter()
    assert run.validate(DATA)["valid/loss"] == run.latest["valid/loss"]


@pytest.mark.parametrize("trained_only", [False, True])
def test_a_merged_adapter_is_not_replaced_although_its_base_fits(trained_only, tmp_path):
    run = tl.fit(with_lora(), DATA, loss=squared, out=tmp_path / "run", steps=2)
    untrained = with_lora()
    untrained.merge_adapter()  # which adds zero to the base
    with pytest.raises(ValueError, match="merged into its base.*unmerge_adapter"):
        tl.load(run.export(tmp_path / "export", trained_only=trained_only), into=untrained)


def test_an_adapter_that_was_merged_before_the_run_is_no_obstacle(tmp_path):
    def build():
        body = with_lora()
        nn.init.ones_(body.base_model.model[0].lora_B["default"].weight)
        body.merge_adapter()
        return nn.Sequential(body.requires_grad_(False), nn.Linear(2, 1))

    tl.fit(build(), DATA, loss=squared, out=tmp_path, steps=2)
    run = tl.fit(model := build(), DATA, loss=squared, out=tmp_path, steps=4)
    assert torch.equal(run.load(into=build())(DATA), model(DATA))


def test_a_damaged_base_is_named_and_a_deleted_one_is_written_again(tmp_path):
    class Delete(tl.Callback):
        def after_step(self, training):
            for file in tmp_path.glob("checkpoints/base-*") if training.step == 3 else ():
                file.unlink()

    run = fit(Adapted(), tmp_path, callbacks=[Delete()])
    assert torch.equal(run.weights(2)["body.weight"], Adapted().body.weight)
    (base,) = tmp_path.glob("checkpoints/base-*")
    base.write_bytes(base.read_bytes()[:-1] + b"\x7f")
    for attempt in (run.weights, lambda: fit(Adapted(), tmp_path, steps=8)):
        with pytest.raises(ValueError, match=f"{base.name}.*never trained.*damaged"):
            attempt()


def test_the_base_lies_with_linked_checkpoints_and_goes_with_an_overwritten_run(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    fit(Adapted(), tmp_path / "run")
    run = fit(Adapted(seed=1), tmp_path / "run", overwrite=True)
    assert len(list(tmp_path.glob("disk/base-*"))) == 1 and torch.equal(
        run.weights()["body.bias"], Adapted(1).body.bias
    )


def test_a_sharded_model_is_stored_once_too(tmp_path):
    class Tied(Adapted):
        def __init__(self):
            super().__init__(frozen=False)
            self.first = nn.Linear(200, 200).requires_grad_(False)

        def loss(self, batch):
            return super().loss(self.first(batch))

    sharded = fit(Tied(), tmp_path / "sharded", processes=2, shard=True)
    alone = fit(Tied(), tmp_path / "alone", micro_batch=2)
    torch.testing.assert_close(sharded.weights(ema=0.5), alone.weights(ema=0.5), rtol=1e-3, atol=1e-4)
    assert size_of(sharded.path) == pytest.approx(size_of(alone.path), rel=0.01)


def test_lora_on_distilgpt2_takes_under_5_mb_a_checkpoint(downloadable, tmp_path):
    import peft
    import transformers

    def build():
        base = transformers.AutoModelForCausalLM.from_pretrained(downloadable("distilbert/distilgpt2"))
        return peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", fan_in_fan_out=True))

    def loss(model, tokens):
        return model(input_ids=tokens, labels=tokens).loss

    tokens, model = torch.arange(16).view(2, 8), build()
    run = tl.fit(model, tokens, loss=loss, out=tmp_path / "run", steps=2, batch_size=2, save_every=1, ema=0.9)
    assert run.checkpoints == [1, 2] and all(size_of(folder) < 5e6 for folder in run.path.glob("checkpoints/step-*"))
    assert size_of(run.path) < sum(parameter.nbytes for parameter in model.parameters()) + 5e6
    adapter = tl.load(run.export(tmp_path / "adapter", trained_only=True), into=build())
    assert size_of(tmp_path / "adapter") < 4e5 and loss(adapter, tokens) == loss(model.eval(), tokens)
