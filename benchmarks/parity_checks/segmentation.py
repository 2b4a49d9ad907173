"""CIMD: the U-Net, the two encoders, each term of the loss, and the samples of DDPM and DDIM."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import trainlab as tl
from trainlab.recipes.segmentation.importing import convert, import_checkpoint, with_encoders
from trainlab.recipes.segmentation.recipe import Segmentation

from .cases import Case, Comparison


def imported(case: Case, name: str, **changes: Any) -> Segmentation:
    """The case's U-Net, saved as the authors' average beside live weights that are all zero, and imported."""
    (folder := case.scratch / name).mkdir()
    average = {f"module.{key}": value for key, value in case.weights.items()}
    torch.save(average, folder / "emasavedmodel_0.9999_005000.pt")
    torch.save({key: torch.zeros_like(value) for key, value in average.items()}, folder / "savedmodel005000.pt")

    sizes, diffusion = case.about["sizes"], case.about["diffusion"]
    flags = {key: sizes[key] for key in ("image_size", "heads", "norm_groups")}
    flags |= {key: diffusion[key] for key in ("timesteps", "target", "learn_sigma", "rescale_timesteps")}
    flags |= {"noise_schedule": diffusion["schedule"], **changes}
    model = tl.load(import_checkpoint(folder / "savedmodel005000.pt", folder / "export", **flags))
    model.config.rescale_learned_sigmas = diffusion["rescale_learned_sigmas"]  # a flag of training
    encoders = {key: value for key, value in case.io.items() if key.startswith(("prior.", "posterior."))}
    return with_encoders(model, encoders, case.folder / "io.safetensors")


def training_pass(model: Segmentation, batch: dict[str, Tensor], t: Tensor, noise: Tensor) -> dict[str, Tensor]:
    """All that the recipe computes on the way to its loss, under the case's names."""
    seen = {}

    def keep_unet(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.update(noisy_mask=inputs[0][:, -1:], output=output)

    def keep_encoder(encoder: nn.Module, _: Any, output: tuple[Tensor, Tensor]) -> None:
        name = "prior" if encoder is model.prior else "posterior"
        seen.update({f"{name}_mean": output[0], f"{name}_log_sigma": output[1] / 2})

    with (
        model.unet.register_forward_hook(keep_unet),
        model.prior.register_forward_hook(keep_encoder),
        model.posterior.register_forward_hook(keep_encoder),
    ):
        terms = model.terms(batch, t, noise)
    with (
        mock.patch.object(model.times, "draw", return_value=(t, torch.ones(len(t)))),
        mock.patch.object(torch, "randn_like", return_value=noise),
    ):
        return seen | terms | {"loss": terms["total"], "mean loss": model.loss(batch).value}


def sampled(model: Segmentation, batch: dict[str, Tensor], noises: list[Tensor], **changes: Any) -> Tensor:
    """One sample per image, for which the recipe draws `noises` in turn."""
    model.config, waiting = replace(model.config, **changes), iter(noises)
    with mock.patch.object(Tensor, "normal_", lambda tensor, **_: tensor.copy_(next(waiting))):
        return model.generate(batch, n=1)


@torch.no_grad()
def compare(case: Case) -> Iterator[Comparison]:
    io, model = case.io, imported(case, "checkpoint")
    batch = {name: io[name] for name in ("image", "mask", "label") if name in io}
    ours = training_pass(model, batch, io["t"], io["noise"])
    if ours["output"].shape[1] < io["output"].shape[1]:  # the import has dropped the channel of a fixed variance
        whole = training_pass(imported(case, "both channels", learn_sigma=True), batch, io["t"], io["noise"])
        ours["output"] = torch.cat([ours["output"], whole["output"][:, 1:]], dim=1)

    if "vb" in ours:  # the authors report this term with its weight
        ours["vb"] = ours["vb"] * model.term_weights().get("vb", 1)

    latents = [f"{encoder}_{part}" for encoder in ("prior", "posterior") for part in ("mean", "log_sigma")]
    for name in ("noisy_mask", "output", *latents):
        yield Comparison(name, ours[name], io[name], absolute=case.tolerance("output"))
    for name in ("mse", *["vb"] * model.config.learn_sigma, "kl", "loss"):
        yield Comparison(name, ours[name], io[name], relative=case.tolerance("loss"))
    yield Comparison("mean loss", ours["mean loss"], io["loss"].mean(), relative=case.tolerance("loss"))

    respacing = str(len(io["ddpm_noise"]) + 1)
    for sampler, later in (("ddpm", io["ddpm_noise"]), ("ddim", [])):
        sample = sampled(model, batch, [io["sample_start"], *later], sampler=sampler, respacing=respacing)
        yield Comparison(f"{sampler}_sample", sample, io[f"{sampler}_sample"], absolute=case.tolerance("samples"))


def published(layout: dict[str, list[int]], name: str) -> None:
    """`convert` refuses a missing or an extra tensor. No tensor depends on the image size, and 1024 suits any depth."""
    with torch.device("meta"):
        convert({key: torch.empty(shape) for key, shape in layout.items()}, name, image_size=1024)
