"""FlowInOne: the imported recipe beside the authors' encoder, velocity network, tower, loss and sampler.

The cases begin at the frozen parts' outputs and end at latents, so neither frozen part is ever loaded.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

import trainlab as tl
from trainlab.recipes.image.importing import convert, import_checkpoint
from trainlab.recipes.image.recipe import FlowInOne

from .cases import Case, Comparison


def imported(case: Case) -> FlowInOne:
    """From a checkpoint's folder in which the case is the average, and the live weights are all zeros."""
    (folder := case.scratch / "1000.ckpt").mkdir()
    torch.save(case.weights, folder / "nnet_ema.pth")
    torch.save({name: torch.zeros_like(tensor) for name, tensor in case.weights.items()}, folder / "nnet.pth")
    flags = {name: case.about["sizes"][name] for name in ("heads", "encoder_heads", "tower_heads", "image_size")}
    return tl.load(import_checkpoint(folder, case.scratch / "imported", **flags))


def batch_of(io: dict[str, Tensor]) -> dict[str, Tensor]:
    """An encoded batch, whose latents have a deviation of zero."""
    latents = {"source": io["source"], "latent": io["target_latent"]}
    batch = {name: torch.stack([mean, torch.zeros_like(mean)], dim=1) for name, mean in latents.items()}
    batch |= {"features": io["features"], "uses_source": io["uses_source"], "target": io["target_picture"]}
    return batch | {"skipped": torch.zeros(len(io["features"]))}


@contextmanager
def draws_of_the_case(recipe: FlowInOne, io: dict[str, Tensor]) -> Iterator[None]:
    """Give the recipe the case's noise and times in place of random ones."""
    noise = io["noise"][:, None]

    def batch_noise(rows: int, shape: tuple[int, ...], purpose: str) -> Tensor:
        return noise.expand(rows, *shape) if purpose == "latents" else torch.zeros(rows, *shape)

    with (
        mock.patch("trainlab.recipes.image.recipe.batch_noise", batch_noise),
        mock.patch("torch.randn_like", noise.expand_as),
        mock.patch.object(recipe, "draw_times", lambda count: io["t"]),
    ):
        yield


def network_outputs(recipe: FlowInOne, batch: dict[str, Tensor], io: dict[str, Tensor]) -> dict[str, Tensor]:
    """By the case's names. The hooks come second, since they can switch off PyTorch's fused kernels."""
    prediction, seen = recipe.forward_pass(batch), {}
    inputs = [io[name] for name in ("z", "t", "source", "uses_source", "null")]
    found = dict(zip(("velocity_fine", "velocity_coarse"), recipe.velocities(*inputs), strict=True))
    found |= dict(zip(("mean", "log_variance"), recipe.encoder(batch["features"]), strict=True))
    found |= {"start": prediction.start, "tower": prediction.tower}

    inner = ["encoder.shorten", "encoder.layers.0", "velocity.coarse.blocks.0", "velocity.joined_norm"]
    for name in inner:
        recipe.get_submodule(name).register_forward_hook(lambda *call, name=name: seen.update({name: call[2]}))
    recipe.encoder(batch["features"]), recipe.velocities(*inputs)
    tokens, first_layer, first_block, joined = (seen[name] for name in inner)
    found |= {"encoder_tokens": tokens.mT, "encoder_first_layer": first_layer, "first_block": first_block}
    return found | {"upsampled": joined.unflatten(1, io["z"].shape[2:])}


@torch.no_grad()
def compare(case: Case) -> Iterator[Comparison]:
    recipe, io, batch = imported(case), case.io, batch_of(case.io)
    tight, loose = case.tolerance("for velocities"), case.tolerance("for the encoder")
    with draws_of_the_case(recipe, io):
        terms, total, samples = recipe.terms(batch), recipe.loss(batch).value, {}
        for name in io:
            if steps := re.fullmatch(r"sample_(\d+)_steps", name):
                guidance = re.findall(r"guidance (\d+(?:\.\d+)?)", case.about["tensors"][name]["meaning"])[0]
                samples[name] = recipe.generate_latents(batch, float(guidance), int(steps[1]))
        outputs = network_outputs(recipe, batch, io)

    for name, ours in outputs.items():  # the tower needs no wider tolerance, since its GELU is the authors'
        is_the_encoders = name.startswith("encoder") or name in ("mean", "log_variance", "start")
        yield Comparison(name, ours, io[name], absolute=loose if is_the_encoders else tight)
    for name, ours in {"loss_flow": terms["flow"], "loss_prior": terms["prior"], "loss_total": total}.items():
        yield Comparison(name, ours, io[name], relative=tight)
    yield Comparison("loss_contrast", terms["contrast"].mean(), io["loss_contrast"], absolute=tight)
    for name, ours in samples.items():
        yield Comparison(name, ours, io[name], absolute=case.tolerance("samples"))


def published(layout: dict[str, list[int]], name: str) -> None:
    convert({key: torch.empty(shape, device="meta") for key, shape in layout.items()}, name)
