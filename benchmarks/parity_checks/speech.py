"""MahaTTS v2's S2A. The authors' tensors are (B, channels, time), and ours are (B, time, channels)."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from parity_checks.cases import Case, Comparison
from torch import Tensor

import trainlab as tl
from trainlab.blocks.flow import Velocity
from trainlab.recipes.speech.importing import convert, import_checkpoint
from trainlab.recipes.speech.recipe import Speech


def imported(case: Case) -> Speech:
    norms = {"mean_val": case.io["mean"], "std": case.io["deviation"]}
    torch.save({"model": case.weights, "norms": norms, "epoch": 0, "step": 0}, file := case.scratch / "m2.pt")
    return tl.load(import_checkpoint(file, case.scratch / "imported"))


def training_pass(recipe: Speech, batch: dict[str, Any], t: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """What `recipe.loss` computes when it draws these times and this noise."""
    net, seen = recipe.net, {}
    hooks = [
        net.voice.register_forward_hook(lambda _, inputs, output: seen.update(voice=output[:, 0])),
        net.token_norm.register_forward_hook(lambda _, inputs, output: seen.update(token_features=output.mT)),
        net.time_norm.register_forward_hook(lambda _, inputs, output: seen.update(time_embedding=output[:, 0])),
        net.register_forward_hook(lambda _, inputs, output: seen.update(x_t=inputs[0].mT, velocity=output.mT)),
    ]
    with mock.patch.object(recipe, "draw_times", return_value=t), mock.patch("torch.randn_like", return_value=noise):
        loss = recipe.loss(batch).value
    for hook in hooks:
        hook.remove()
    return seen | {"loss": loss}


def velocity_when_generating(recipe: Speech, batch: dict[str, Any]) -> Velocity:
    """The velocity field that `recipe.generate` hands to its sampler."""
    with mock.patch.object(recipe, "sampler", side_effect=lambda velocity, noise, steps: noise) as sampler:
        recipe.generate(batch)
    return sampler.call_args.args[0]


@torch.no_grad()
def compare(case: Case) -> Iterator[Comparison]:
    recipe, io, tolerance = imported(case), case.io, case.tolerance("velocities")
    rows = zip(io["mel"].mT, io["tokens"], io["references"].mT, strict=True)
    batch = recipe.collate([{"mel": mel, "tokens": tokens, "references": list(clips)} for mel, tokens, clips in rows])

    ours = training_pass(recipe, batch, io["t"], io["noise"].mT)
    for name in ("x_t", "voice", "token_features", "time_embedding", "velocity"):
        yield Comparison(name, ours[name], io[name], absolute=tolerance)
    yield Comparison("loss", ours["loss"], io["loss"], relative=case.tolerance("loss"))

    filled = velocity_when_generating(recipe, batch)(io["x_t"].mT, io["t"]).mT
    yield Comparison("velocity_padded_references", filled, io["velocity_padded_references"], absolute=tolerance)

    # The case's sample was made from the references as they are, and is still normalised.
    recipe.config = dataclasses.replace(recipe.config, fill_references=False)
    steps = re.search(r"(\d+) even Euler steps", case.about["tensors"]["sample"]["meaning"])
    mels = torch.stack(recipe.generate(batch, steps and int(steps[1]), noise=io["noise"].mT))
    sample = (mels - io["mean"]) / io["deviation"]
    yield Comparison("sample", sample.mT, io["sample"], absolute=case.tolerance("sample"))


def published(layout: dict[str, list[int]], name: str) -> None:
    convert({key: torch.empty(shape, device="meta") for key, shape in layout.items()}, name)
