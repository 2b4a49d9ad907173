"""The portrait recipe as research material: its replaceable parts, its conventions, and the authors' checkpoints."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from test_portrait import TINY, write_folders
from torch import nn

import trainlab as tl
from trainlab.blocks.layers import scrambled
from trainlab.recipes.portrait import video
from trainlab.recipes.portrait.commands import evaluate, experiment, sample
from trainlab.recipes.portrait.config import AUTHORS, Config, Conventions
from trainlab.recipes.portrait.data import Gallery
from trainlab.recipes.portrait.importing import import_checkpoint
from trainlab.recipes.portrait.landmarks import Topology
from trainlab.recipes.portrait.people import read_people
from trainlab.recipes.portrait.recipe import Portrait
from trainlab.recipes.portrait.scoring import personalise

SMALL = TINY | dict(identity="stored", inner_steps=1)
BRIEFLY = dict(steps=1, batch_size=2, warmup=0)
FOR_IMPORTS = dict(perceptual="random", perceptual_layers=0, inner_steps=1, support=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = write_folders(tmp_path_factory.mktemp("people"))
    for person in range(4):
        np.save(root / f"src_p{person}_id.npy", 2 * np.eye(4)[person][None])
    return root


@pytest.fixture(scope="module")
def topology(tmp_path_factory):
    mesh, file = Topology.face_mesh(), tmp_path_factory.mktemp("topology") / "points.npz"
    boxes = [[33, 133, 159, 145], [362, 263, 386, 374], [61, 291, 0, 17]]
    np.savez(file, edges=mesh.edges_lines[::2], gaze_points=mesh.iris_ring, box_points=boxes)
    return file


def batch_for(model, data):
    gallery = Gallery(read_people(data, model.topology).people[:1], model.topology, model.config.image_size)
    return gallery.batch(0, 0, [1, 2]) | {"identity": torch.ones(2, 4)}


def built(cls=Portrait, **changes):
    torch.manual_seed(0)
    config = Config(**SMALL | dict(stage="full", scales=1, identity_features=4, gain=1) | changes)
    return scrambled(cls(config, Topology.face_mesh()))


def frames_of(report):
    return np.stack([np.asarray(frame) for frame in video.read_video(report["video"])[0]])


# Replaceable parts


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(6, 3, 3, padding=1)

    def forward(self, batch, refine):
        return self.conv(torch.cat([batch["source_picture"], batch["lines"]], dim=1) / 255).sigmoid()


class Judge(nn.Conv2d):
    def forward(self, pictures):
        return [features := super().forward(pictures), features.mean(dim=1)]


class Mine(Portrait):
    def build_network(self):
        return Painter()

    def build_critics(self):
        return [Judge(3, 2, 3)]

    def loss_terms(self, batch, prediction):
        return super().loss_terms(batch, prediction) | {"dark": prediction.result.mean(dim=(1, 2, 3))}

    def term_weights(self):
        return super().term_weights() | {"dark": 1000}


def test_own_networks_and_terms_serve_every_stage_and_command(data, topology, tmp_path):
    run = experiment(data, recipe=Mine, topology=topology, **SMALL).fit(out=tmp_path / "run", **BRIEFLY)
    for stage in (tl.Run(run.path / "stages/warp"), tl.Run(run.path / "stages/full"), run):
        assert stage.latest["train/loss"] > 1000 * stage.latest["train/dark"] > 0 and len(stage.previews()) == 2
        assert not stage.warnings and "generator.conv.weight" in stage.weights()

    with pytest.raises(ValueError, match="into=Mine"):
        evaluate(run.path, limit=2)
    model = run.load(into=Mine(run.load(into=Mine).config, Topology.face_mesh()))
    assert model.topology.box_points is not None and model.networks() == []
    scores = evaluate(run, limit=2, adapt_steps=1)
    assert scores == evaluate(run.export(tmp_path / "export"), data, limit=2, adapt_steps=1, into=model)
    assert scores["metrics"].keys() == {"l1", "psnr", "eye_error", "mouth_error", "l1_adapted"}
    assert all(found.keys() <= scores["metrics"].keys() for found in scores["baselines"].values())
    assert scores["baselines"]["copy"]["l1"] == scores["baseline"]["copy"]
    assert sample(run.path, tmp_path / "video", into=Mine)["examples"] == 4

    batch, person = batch_for(model, data), read_people(data, model.topology).people[0]
    assert personalise(model, person, steps=2, lr=0.01)[0].generate(batch).mean() < model.generate(batch).mean() - 0.02
    setup = experiment(data, stage="adapt", person="p0", init_from=tmp_path / "export", recipe=Mine, **SMALL)
    assert torch.equal(setup.recipe.generate(batch), model.generate(batch))
    with pytest.raises(ValueError, match="do not fit this Portrait"):
        experiment(data, stage="full", init_from=run.path, **SMALL)


class BlackByGenerate(Portrait):
    def generate(self, batch):
        return 0 * super().generate(batch)


class BlackByAnimate(Portrait):
    def animate(self, batch, features=None):
        return 0 * super().animate(batch, features)


@pytest.mark.parametrize("cls", [BlackByGenerate, BlackByAnimate])
def test_an_overridden_way_to_generate_shows_everywhere(cls, data, tmp_path):
    setup = experiment(data, stage="warp", recipe=cls, **SMALL)
    run, pairs = setup.fit(out=tmp_path / "run", **BRIEFLY), [setup.valid[n] for n in range(3)]
    brightness = torch.stack([pair["picture"] for pair in setup.valid]).float().mean().item() / 255
    assert run.latest["valid/l1"] == pytest.approx(brightness, abs=1e-4)
    assert evaluate(run, split="val")["l1"] == pytest.approx(brightness, abs=1e-4)
    made = run.predict(lambda model, batch: model.generate(batch), pairs, batch_size=2)
    assert [tuple(x.shape) for x in made] == [(2, 3, 32, 32), (1, 3, 32, 32)]
    assert np.median(frames_of(sample(run, tmp_path / "video"))) < 8
    assert np.median(PIL.Image.open(run.previews()[1].path).convert("L")) == 0


def test_terms_and_weights_must_agree(data):
    class Reweighted(Portrait):
        def term_weights(self):
            return super().term_weights() | {"pixel": 3, "eye": 0}

    class Mistyped(Portrait):
        def term_weights(self):
            return super().term_weights() | {"mouht": 1}

    class AsInTheFirstRelease(Portrait):
        def terms(self, batch):
            return {"mouth": super().terms(batch)["mouth"]}

    batch = batch_for(stock := built(), data)
    theirs, ours = stock.loss(batch), built(Reweighted).loss(batch)
    assert "pixel" not in theirs.logs and "eye" not in ours.logs
    torch.testing.assert_close(ours.value, theirs.value + 3 * ours.logs["pixel"] - 50 * theirs.logs["eye"])
    assert built(AsInTheFirstRelease).loss(batch).value == 50 * theirs.logs["mouth"]
    with pytest.raises(ValueError, match="Did you mean mouth"):
        built(Mistyped).loss(batch)
    stock.head = torch.nn.Linear(1, 1)
    with pytest.warns(UserWarning, match="head.weight, head.bias will not be trained"):
        stock.optimizers(0.1)


def test_generate_gives_a_stack_for_each_task(data):
    batch = batch_for(model := built(stage="meta"), data)
    assert torch.equal(model.generate(model.collate([batch] * 3))[2], model.generate(batch))


# Conventions and spectral normalisation


@pytest.mark.parametrize("name", sorted(AUTHORS.keys() - {"unit_identity", "motion_size"}))
def test_each_convention_changes_the_picture(name, data):
    ours, theirs = built(), built(**{name: AUTHORS[name]})
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert (ours.generate(batch_for(ours, data)) - theirs.generate(batch_for(theirs, data))).abs().max() > 1e-3


def test_gain_scales_spectral_weights_and_not_what_they_compute():
    for stage, ratio in (("full", 0.02), ("meta", 1)):
        small, large = (built(stage=stage, gain=gain).spectral_layers() for gain in (0.02, 1))
        for ours, theirs in zip(small, large, strict=True):
            torch.testing.assert_close(ours.weight, ratio * theirs.weight)
            torch.testing.assert_close(ours.effective(), theirs.effective())


def test_a_full_model_keeps_the_function_of_plain_weights(data, tmp_path):
    meta = built(stage="meta")
    for layer in meta.spectral_layers():
        layer.weight.data *= 2
    batch, unchanged = batch_for(meta, data), dict(steps=1, batch_size=1, lr=1e-12)
    run = tl.fit(meta, [batch], out=tmp_path / "meta", **unchanged)
    pairs = [{name: x[0] for name, x in batch.items()}]
    models = [
        run.load(into=built()),
        tl.fit(built(), pairs, out=tmp_path / "full", init_from=run.path, **unchanged).load(),
        experiment(data, stage="full", init_from=run.path, **SMALL).recipe,
    ]
    for model in models:
        torch.testing.assert_close(model.generate(batch), meta.generate(batch))


# Importing

RENAMED = {
    r"warp\.motion\.convs\.(\d)": lambda found: f"ladder_network.layer{int(found[1]) + 1}.0",
    r"warp\.motion\.out": "ladder_network.fc",
    r"warp\.(down|up)\.(\d)\.1": r"warp.\1.\2.0.SameBlock2d",
    r"warp\.down\.(\d)\.0": r"dense_motion_network.hourglass.encoder.down_blocks.\1",
    r"warp\.up\.(\d)\.0": r"dense_motion_network.hourglass.decoder.up_blocks.\1",
    r"warp\.flow": "dense_motion_network.reger",
    r"warp\.occlusion": "dense_motion_network.occlusion_net",
    r"style\.(\d)": r"norm.spatial.\1",
    r"spatial\.0": "mlp_shared.0",
    r"^((?:generator\.source\.\w+|critics\.0\.blocks)\.\d)\.(\d)": lambda f: f"{f[1]}.{('conv', 'norm')[int(f[2])]}",
    r"source\.down": "feature_encoder.encoder.down_blocks",
    r"source\.up": "feature_encoder.decoder.up_blocks",
    r"source\.out": "fuse_high_res",
    r"decoder\.seed": "SPDAE_G.conv1",
    r"decoder\.out": "SPDAE_G.conv_img",
    r"decoder\.blocks\.(\d)": lambda f: "SPDAE_G." + ("head_0", "G_middle_0", "G_middle_1", "up_0")[int(f[1])],
    r"(norms\.\d)\.weight": r"\1.adain.style.linear.weight_orig",
    r"(norms\.\d)\.bias": r"\1.adain.style.linear.bias",
    r"(norm|conv)s\.(\d)": lambda found: f"{found[1]}_{'01s'[int(found[2])]}",
    "shortcut": "conv_s",
    "blend": "mlp_attention.0",
    r"critics\.0\.blocks": "discriminator.discs.1.down_blocks",
    r"critics\.0\.score": "discriminator.discs.1.conv",
}


def their_name(name):
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_the_authors_save(model, spectral=True):
    """A plain model as their container. Its spectral weights are such that their division gives the model's."""
    tensors = {their_name(name): value.detach() for name, value in model.named_parameters()}
    for name in list(tensors):
        if "spatial.2" in name:
            halves = (name.replace("spatial.2", half) for half in ("mlp_gamma", "mlp_beta"))
            tensors |= dict(zip(halves, tensors.pop(name).chunk(2), strict=True))
        elif re.search(r"(reger|occlusion_net)\.0", name):
            tensors[name] = tensors[name][:, None, None]
    for name in (their_name(path) for path, layer in model.named_modules() if layer in model.spectral_layers()):
        weight = tensors.pop(f"{name}.weight")
        u = torch.randn(len(weight))
        v = (row := u @ weight.flatten(1)) / row.square().sum()
        stored = weight.transpose(0, 1) if name.endswith("conv1") else weight
        parts = {"weight_orig": 3 * stored, "weight_u": u, "weight_v": v} if spectral else {"weight": stored}
        tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    container = {"epoch": 3, "optimizer_generator": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}}
    for name, value in tensors.items():
        network, _, rest = name.partition(".")
        container.setdefault(network, {})[rest] = value.contiguous()
    return container


@pytest.fixture(scope="module")
def original(topology):
    config = built(stage="meta", **AUTHORS | {"motion_size": 16}).config
    return scrambled(Portrait(config, Topology.read(topology)))


def saved(container, folder):
    torch.save(container, file := folder / "ckpt_base.pth.tar")
    return file


@pytest.mark.parametrize(("stage", "has_critic"), [("full", True), ("full", False), ("meta", True), ("meta", False)])
def test_each_kind_of_checkpoint_gives_the_same_function(original, topology, data, tmp_path, stage, has_critic):
    container = as_the_authors_save(original, spectral=stage == "full")
    container = {name: value for name, value in container.items() if has_critic or name != "discriminator"}
    model = tl.load(import_checkpoint(saved(container, tmp_path), tmp_path / "out", topology=topology))
    assert (model.config.stage, model.config.identity, model.config.motion_size) == (stage, "stored", 16)
    assert model.fights == (has_critic and stage == "full")
    batch = batch_for(original, data)
    torch.testing.assert_close(model.generate(batch_for(model, data)), original.generate(batch), atol=1e-4, rtol=0)
    if has_critic:
        torch.testing.assert_close(model.critics.state_dict(), original.critics.state_dict())


def test_an_import_samples_scores_and_fine_tunes(original, topology, data, tmp_path, call):
    export, batch = tmp_path / "export", batch_for(original, data)
    file = saved(as_the_authors_save(original), tmp_path)
    call("import", "portrait", file, "--topology", topology, "--out", export)
    assert call("sample", export, "--data", data / "p1", "--out", tmp_path / "video", "--json")["examples"] == 4
    assert call("eval", export, "--data", data, "--limit", 2, "--json")["metrics"]["l1"] > 0

    expected = tl.load(export).generate(batch)
    for stage in (None, "meta", "adapt"):
        setup = experiment(data, init_from=export, stage=stage, person="p0", **FOR_IMPORTS)
        assert torch.equal(setup.recipe.generate(batch), expected) and setup.train[0]["identity"].max() == 2
    run = experiment(data, init_from=export, **FOR_IMPORTS).fit(out=tmp_path / "run", lr=1e-12, **BRIEFLY)
    torch.testing.assert_close(run.load().generate(batch), expected)
    assert run.load().config.stage == "full" and not run.warnings

    later = experiment(data, init_from=run.path, stage="meta", boxes="exact", **FOR_IMPORTS).recipe.config
    assert (later.flow_grid, later.boxes, later.image_size) == ("corners", "exact", 32)
    with pytest.raises(ValueError, match="Leave image_size out"):
        experiment(data, init_from=export, image_size=64)
    with pytest.raises(ValueError, match="Leave motion_size out"):
        experiment(data, init_from=export, motion_size=64)
    with pytest.raises(ValueError, match="trainlab import portrait"):
        experiment(data, init_from=file)


def test_the_paper_preset_leaves_a_start_its_conventions(data):
    start = Path(__file__).with_name("format-1") / "portrait" / "export"
    config = experiment(data, "paper", init_from=start, stage="full", scales=1, **FOR_IMPORTS).recipe.config
    assert replace(config, **vars(Conventions())) == config
    assert vars(experiment(data, "paper", stage="full", scales=1, **SMALL).recipe.config).items() >= AUTHORS.items()


def test_refusals_name_the_cause(original, topology, tmp_path):
    def refusal(container, topology=topology):
        with pytest.raises(ValueError) as caught:
            import_checkpoint(saved(container, tmp_path), tmp_path / "out", topology=topology)
        assert not (tmp_path / "out").exists()
        return str(caught.value)

    whole = as_the_authors_save(original)
    assert "params_ema.conv.weight" in refusal({"params_ema": {"conv.weight": torch.ones(1)}}, topology=None)
    for name in ("SPDAE_G.up_0.conv_1.weight_v", "SPDAE_G.head_0.conv_0.weight_orig", "fuse_high_res.bias"):
        assert name in refusal(whole | {"generator": {k: v for k, v in whole["generator"].items() if k != name}})
    assert "extra.weight" in refusal(whole | {"generator": whole["generator"] | {"extra.weight": torch.ones(1)}})
    assert "--topology" in refusal(whole, topology=None)
    Topology.face_mesh().save(tmp_path / "mesh.npz")
    assert "box_points" in refusal(whole, topology=tmp_path / "mesh.npz")
