"""The image recipe as research material: subclasses that replace its parts, and the authors' checkpoints."""

import numpy as np
import PIL.Image
import pytest
import torch
from test_image import picture, write_pairs
from torch import nn

import trainlab as tl
from trainlab.recipes.image.commands import evaluate, experiment, sample
from trainlab.recipes.image.config import AUTHORS, Conventions
from trainlab.recipes.image.importing import convert, import_checkpoint
from trainlab.recipes.image.recipe import FlowInOne

TINY = dict(embedder="random", embedder_layer=0, embedder_size=16, image_size=8, sample_steps=2, cache=False)
TINY |= dict(encoder_width=8, encoder_heads=2, encoder_hidden=8, tower_width=4, widths=(8, 4), depths=(1, 1), heads=2)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


def first_batch(setup):
    return setup.recipe.collate([setup.train[n] for n in range(4)])


def from_seed(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


class Network(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.blends = nn.Conv2d(channels, channels, 1), nn.Parameter(torch.ones(()))

    def forward(self, z, t, source, uses_source, null):
        given = torch.where((uses_source & ~null)[:, None, None, None], source, 0)
        return self.conv(z * t[:, None, None, None] + self.blends * given)


class Mine(FlowInOne):
    """Its sampler ignores the network, so that every picture is the autoencoder's mean patch."""

    def build_network(self):
        return Network(self.config.latent_shape[0])

    def loss_terms(self, batch, prediction):
        return super().loss_terms(batch, prediction) | {"small": prediction.fine.abs()}

    def term_weights(self):
        return super().term_weights() | {"small": 3.0}

    def sampler(self, velocity, start, steps):
        return 0 * velocity(start, start.new_zeros(len(start)))


@pytest.fixture(scope="module")
def mine(pairs, tmp_path_factory):
    setup = experiment(pairs, recipe=Mine, **TINY)
    return setup, setup.fit(out=tmp_path_factory.mktemp("mine"), steps=2, batch_size=4, log_every=1)


def test_a_subclass_trains_its_own_network_on_its_own_term(mine):
    setup, run = mine
    logged = {name: run.history[f"train/{name}"] for name in ("loss", "flow", "prior", "contrast", "small")}
    expected = logged["flow"] + 0.01 * logged["prior"] + 0.3 * logged["contrast"] + 3 * logged["small"]
    assert np.allclose(logged["loss"], expected, rtol=1e-5) and run.weights()["velocity.blends"] != 1
    assert {group["lr"] for group in setup.recipe.optimizers(1.0).param_groups} == {1.0}  # it has no timed norm
    assert setup.recipe.feature_mean.any()
    with pytest.raises(TypeError, match="This one is a Network"):
        setup.recipe.gate_maps(first_batch(setup))


def test_its_sampler_makes_all_pictures_and_into_brings_the_autoencoder(mine, tmp_path):
    setup, run = mine
    blank = setup.recipe.frozen.autoencoder.decode(torch.zeros(1, 8, 2, 2)).clamp(0, 1)[0]
    results = run.predict(lambda model, batch: model.generate(batch), setup.train, batch_size=4)
    assert [len(result) for result in results] == [4, 4, 2] and torch.allclose(torch.cat(results), blank)
    assert torch.allclose(setup.recipe.previews(first_batch(setup))["pairs"].data[4:8], blank)

    with pytest.raises(ValueError, match="into=Mine"):
        evaluate(tl.Run(run.path))
    sample(run.export(tmp_path / "export"), tmp_path / "out", data=setup.train.source, into=Mine)
    written = np.asarray(PIL.Image.open(tmp_path / "out/input_pair.1.generated.png"))
    assert np.abs(written - 255 * blank.permute(1, 2, 0).numpy()).max() <= 1

    scores = evaluate(run, split="all")
    assert scores["metrics"] == {name: scores[name] for name in ("frechet", "psnr")}
    assert scores["baselines"]["shuffled_source"] == {"psnr": pytest.approx(scores["psnr"])}
    assert scores["baselines"]["copy"] == {name: scores["baseline"][f"{name}_copy"] for name in ("frechet", "psnr")}
    assert evaluate(run.path, split="all", into=Mine(setup.recipe.config))["metrics"] == scores["metrics"]


def test_loading_into_a_recipe_leaves_alone_those_that_share_its_frozen_parts(mine, tmp_path):
    other = experiment(write_pairs(tmp_path, 5), **TINY).recipe
    before = other.frozen.autoencoder.mean.clone()
    loaded = mine[1].load(into=Mine(other.config, other.frozen))
    assert torch.equal(loaded.frozen.autoencoder.mean, mine[0].recipe.frozen.autoencoder.mean)
    assert torch.equal(other.frozen.autoencoder.mean, before) and not torch.equal(
        loaded.frozen.autoencoder.mean, before
    )


def test_the_path_the_times_the_encoder_and_the_tower_are_replaceable(mine):
    class Encoder(nn.Module):
        def forward(self, features):
            return features.new_full((len(features), 32), 2), features.new_full((len(features), 32), -100)

    class Other(FlowInOne):
        def build_encoder(self):
            return Encoder()

        def build_tower(self):
            return nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(32))

        def draw_times(self, count):
            return torch.full((count,), 0.5)

        def path(self, start, data, t):
            t = t[:, None, None, None]
            return start + t**2 * (data - start), 2 * t * (data - start)

        def loss_terms(self, batch, prediction):
            self.seen = prediction
            return super().loss_terms(batch, prediction)

    recipe, batch = Other(mine[0].recipe.config, mine[0].recipe.frozen), first_batch(mine[0])
    flow, seen = recipe.loss(batch).logs["flow"], recipe.seen
    torch.testing.assert_close((seen.z_t, seen.velocity), (1.5 + seen.target / 4, seen.target - 2))
    assert flow > (seen.fine - seen.velocity).square().mean()  # the coarse stage adds to it
    torch.testing.assert_close(seen.tower.mean(), batch["target"].float().mean() / 255)


def test_subclasses_in_the_style_of_release_0_1_take_effect(mine, monkeypatch):
    class Older(FlowInOne):
        def terms(self, batch):
            terms = super().terms(batch)
            return {"flow": terms["flow"], "scale": self.contrast.expand(4)}

        def generate(self, batch):
            return torch.full((len(batch["input"]), 3, 8, 8), self.config.sample_steps / 10)

    recipe, batch = Older(mine[0].recipe.config, mine[0].recipe.frozen), first_batch(mine[0])
    with pytest.warns(UserWarning, match="adds scale, which is logged and not trained on"):
        loss = recipe.loss(batch)
    assert loss.value == loss.logs["flow"] and loss.logs["scale"] == recipe.contrast  # as in that release
    recipe.term_weights = lambda: {"scale": 1}
    (loss := recipe.loss(batch)).value.backward()
    assert recipe.contrast.grad == 1 and loss.value == loss.logs["flow"] + loss.logs["scale"]
    assert (recipe.previews(batch)["pairs"].data[4:8] == 0.2).all()
    monkeypatch.setattr("trainlab.recipes.image.recipe.too_big_for_previews", lambda _: True)
    assert (recipe.previews(batch)["pairs"].data[1] == 0.1).all() and recipe.config.sample_steps == 2


def test_a_mistyped_weight_and_a_network_of_another_shape_are_refused(mine):
    class Mistyped(Mine):
        def term_weights(self):
            return {"smal": 2}

    recipe, batch = Mistyped(mine[0].recipe.config, mine[0].recipe.frozen), first_batch(mine[0])
    with pytest.raises(ValueError, match="Did you mean small"):
        recipe.loss(batch)
    recipe.velocity.conv = nn.Conv2d(8, 1, 1)  # which would broadcast
    with pytest.raises(ValueError, match=r"returned shape \(4, 1, 2, 2\)"):
        recipe.generate(batch, guidance=1)


def test_a_run_takes_over_the_conventions_of_its_start_in_both_directions(pairs, mine, tmp_path):
    config = experiment(
        pairs, "paper", init_from=mine[1].path, autoencoder="fitted", tower_layers=0, **TINY
    ).recipe.config
    assert vars(Conventions()).items() <= vars(config).items()

    experiment(pairs, **TINY | AUTHORS, valid_frechet=False).fit(out=tmp_path, steps=1, batch_size=2)
    setup = experiment(pairs, init_from=tmp_path, **TINY, valid_frechet=False)
    assert all(getattr(setup.recipe.config, name) == AUTHORS[name] for name in vars(Conventions()))
    assert not setup.recipe.feature_mean.any()
    # Release 0.1 took these two from the preset, and its runs must still resume.
    with pytest.warns(UserWarning, match="has framing='both', exp_scale=False, and this recipe has not"):
        setup.fit(out=tmp_path / "tuned", steps=1, batch_size=2)


def authors_weights(tower=True):
    """Random tensors under the authors' names, for features (64, 32), latents (4, 4, 4) and pictures of 16 px."""
    shapes = {}

    def layer(name, *shape, bias=True):
        shapes.update({f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {}))

    def timed(width, *names):
        for name in names:
            shapes.update(
                {f"{name}.{leaf}": (width,) for leaf in ("param0", "param1", "nodecay_weight", "nodecay_bias")}
            )

    layer("adapter.0", 8, 32), layer("token_compressor", 3, 64), layer("context_encoder.linear", 128, 12)
    for name in ("context_encoder.layers.0", "context_encoder.reduction_layers.0"):
        for letter in "QKVO":
            layer(f"{name}.attn.W_{letter}", 8, 8)
        layer(f"{name}.feed_forward.ffn_1", 6, 8), layer(f"{name}.feed_forward.ffn_2", 8, 6)
        shapes |= {f"{name}.norm{n}.{leaf}": (8,) for n in (1, 2) for leaf in "gb"}
    layer("context_encoder.reduction_layers.0.reduction", 4, 8)

    for name, width, patch in [("0.input_layer", 16, 2), ("0.image_latent_layer", 16, 2), ("1.input_layer", 4, 1)]:
        layer(f"stages.{name}.1", width, 4, patch, patch)
        layer(f"stages.{name}.3.position_embeddings", 16 // patch**2, width, bias=False)
    for stage, width, depth in [("stages.0", 16, 1), ("stages.1", 4, 3)]:
        timed(width, f"{stage}.output_layer.0.weight", f"{stage}.output_layer.0.bias")
        layer(f"{stage}.output_layer.2", 4, width, 3, 3)
        for mlp in (f"{stage}.blocks.{n}.block2" for n in range(depth)):
            timed(width, f"{mlp}.norm.scale"), layer(f"{mlp}.w2", width, 2 * width)
            layer(f"{mlp}.w0", 2 * width, width), layer(f"{mlp}.w1", 2 * width, width)
    own, cross = "stages.0.blocks.0.block1", "stages.0.blocks.0.block1_cross"
    timed(16, f"{own}.norm.scale", f"{cross}.norm_q.scale", f"{cross}.norm_kv.scale")
    for name, rows in {f"{own}.query_key_value": 48, f"{cross}.query": 16, f"{cross}.key_value": 32}.items():
        layer(name, rows, 16, bias=False)
    layer(f"{own}.dense", 16, 16), layer(f"{cross}.dense", 16, 16)
    layer(f"{cross}.weight_mlp.0", 4, 32), layer(f"{cross}.weight_mlp.2", 1, 4)
    shapes |= {"stages.0.tensor_true": (1,), "stages.0.tensor_false": (1,)}
    for n, width in [(0, 32), (2, 4)]:
        timed(width, f"stages.1.upsample.{n}.weight", f"stages.1.upsample.{n}.bias")
    layer("stages.1.upsample.1.kernel", 16, 32), layer("stages.1.skip_denses.0", 4, 8)
    for n in range(3):
        layer(f"stages.1.blocks.{n}.block1.1", 4, 1, 7, 7)

    if tower:
        trunk = "open_clip.visual.trunk"
        shapes |= {"open_clip.logit_scale": (), f"{trunk}.pos_embed": (1, 1, 4), f"{trunk}.attn_pool.latent": (1, 1, 4)}
        parts = {"patch_embed.proj": (4, 3, 16, 16), "blocks.0.attn.qkv": (12, 4), "attn_pool.kv": (8, 4)}
        parts |= dict.fromkeys(["blocks.0.attn.proj", "attn_pool.q", "attn_pool.proj"], (4, 4))
        parts |= dict.fromkeys(["blocks.0.norm1", "blocks.0.norm2", "norm", "attn_pool.norm"], (4,))
        for owner in ("blocks.0", "attn_pool"):
            parts |= {f"{owner}.mlp.fc1": (16, 4), f"{owner}.mlp.fc2": (4, 16)}
        for name, shape in parts.items():
            layer(f"{trunk}.{name}", *shape)
        for name, shape in {"fc1": (64, 4), "norm": (64,), "fc2": (64, 64)}.items():
            layer(f"open_clip_output.{name}", *shape)
    generator = torch.Generator().manual_seed(0)
    return {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def test_an_import_prefers_the_average_and_opens_without_frozen_parts(call, tmp_path, capfd):
    (folder := tmp_path / "60000.ckpt").mkdir()
    average = authors_weights(tower=False)
    torch.save(average, folder / "nnet_ema.pth")
    torch.save({f"module.{name}": -tensor for name, tensor in average.items()}, folder / "nnet.pth")
    parts = dict(embedder="./absent", autoencoder="./absent", encoder_heads=2)
    for n, (file, live) in enumerate([(folder, False), (folder / "nnet.pth", False), (folder, True)]):
        model = tl.load(import_checkpoint(file, tmp_path / str(n), live=live, **parts))
        assert torch.equal(model.encoder.narrow.bias, average["adapter.0.bias"] * (-1 if live else 1))
    said = capfd.readouterr().out
    assert "--heads 16" in said and "--encoder-heads" not in said and "has no tower" in said
    assert (model.config.depths, model.config.image_size, model.config.contrastive_weight) == ((1, 3), 32, 0)
    with pytest.raises(FileNotFoundError, match="=./absent is not a folder"):
        model.generate(model.batch_of([picture(0)]))

    report = call("import", "image", folder, "--out", tmp_path / "flags", "--heads", 4, "--json")
    assert (report["weights"], report["config"]["heads"]) == ("average", 4)
    assert AUTHORS.items() <= report["config"].items()


@pytest.mark.parametrize(
    "lost, added, choices, said",
    [
        ("adapter", {}, {}, "It lacks adapter.0.weight"),
        ("stages.1.blocks.2.", {}, {}, "It lacks stages.1.blocks.2.block2.norm.scale.param0"),
        ("open_clip_output", {}, {}, "It lacks open_clip_output.fc1.weight"),
        ("open_clip.", {}, {}, "It lacks open_clip.visual.trunk.pos_embed"),
        ((), {"stages.2.input_layer.1.bias": torch.ones(4)}, {}, "no place for its stages.2.input_layer.1.bias"),
        ((), {"adapter.0.weight": torch.ones(8)}, {}, "too few axes"),
        ((), {}, {"heads": 3}, "multiple of heads=3.* by --heads"),
        ((), {}, {"image_size": 32}, r"pos_embed \(1, 1, 4\) does not go with"),
        ((), {}, {"autoencoder": "fitted"}, "no fitted autoencoder"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(lost, added, choices, said):
    tensors = {name: tensor for name, tensor in authors_weights().items() if not name.startswith(lost)}
    with pytest.raises(ValueError, match=f"(?s)model.pth.*{said}"):
        convert(tensors | added, "model.pth", **choices)


@pytest.fixture(scope="module")
def importing(tmp_path_factory):
    """Imports one file with small frozen parts. The autoencoder has a shift of its own, which the authors' lacks."""
    import diffusers

    folder = tmp_path_factory.mktemp("authors")
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 3, up_block_types=["UpDecoderBlock2D"] * 3)
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[2] * 3, norm_num_groups=1, shift_factor=3.0)
    vae.save_pretrained(folder / "vae")
    torch.save(authors_weights(), folder / "flowinone.pth")
    flags = dict(embedder="random", embedder_layer=0, embedder_size=16, autoencoder=str(folder / "vae"), heads=2)
    return lambda out, **changes: import_checkpoint(folder / "flowinone.pth", out, encoder_heads=2, **flags | changes)


def test_an_import_samples_scores_and_fine_tunes(importing, pairs, tmp_path):
    export = importing(tmp_path / "imported")
    picture(0, (64, 32)).save(tmp_path / "wide.png")
    sample(export, tmp_path / "out", data=tmp_path / "wide.png", sample_steps=2)
    assert PIL.Image.open(tmp_path / "out/wide.generated.png").size == (16, 16)  # the source is cropped
    scores = evaluate(export, pairs, split="all", limit=4, sample_steps=2)
    assert scores["guidance"] == 7 and scores["metrics"]["frechet"] > 0 and scores["examples"] == 4

    setup = experiment(pairs, init_from=export, cache=False, valid_frechet=False)
    run = setup.fit(out=tmp_path / "tuned", steps=1, batch_size=2, lr=1e-12)
    start, tuned, batch = tl.load(export), run.load(), first_batch(setup)
    assert not list(start.frozen.children())[1:]  # the autoencoder waits until it is used
    for output in (lambda model: model.generate(batch, steps=2), lambda model: model.loss(batch).value):
        torch.testing.assert_close(from_seed(output, tuned), from_seed(output, start))
    assert not tuned.feature_mean.any() and (tuned.feature_scale == 1).all() and tuned.frozen.autoencoder.shift == 0
    assert experiment(pairs, "paper", init_from=run.path).recipe.config.depths == (1, 3)
    assert run.load(into=FlowInOne(tuned.config)).generate(batch, steps=1).shape == (4, 3, 16, 16)


@pytest.mark.parametrize(
    "changes, said",
    [
        (
            dict(embedder_layer=1),
            r"embedder=random gives features of shape \(16, 64\), and the network takes \(64, 32\)",
        ),
        (dict(image_size=24), r"gives latents of shape \(4, 6, 6\) at image_size=24"),
    ],
)
def test_frozen_parts_that_do_not_fit_an_import_are_named(importing, pairs, tmp_path, changes, said):
    export = importing(tmp_path / "imported", **changes)
    with pytest.raises(ValueError, match=said):
        sample(export, tmp_path / "out", data=pairs)
    with pytest.raises(ValueError, match=said):
        experiment(pairs, init_from=export)
    assert not (tmp_path / "out").exists()
