"""The portrait recipe beside MetaPortrait's base model."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import PIL.Image
import torch
from torch import Tensor

import trainlab as tl
from trainlab.engine.contract.recipe import Progress, at
from trainlab.recipes.portrait.identities import gallery_for
from trainlab.recipes.portrait.importing import convert, import_checkpoint
from trainlab.recipes.portrait.landmarks import Topology
from trainlab.recipes.portrait.layers import corner_grid
from trainlab.recipes.portrait.objective import region_term
from trainlab.recipes.portrait.people import Frame, Person
from trainlab.recipes.portrait.recipe import Portrait
from trainlab.recipes.portrait.refining import GUIDES

from .cases import Case, Comparison

TERMS = {"loss_eye": "eye", "loss_mouth": "mouth", "loss_gen_gan": "adversarial", "loss_feature_matching": "matching"}


def imported(case: Case) -> Path:
    """The case as the file that the authors' training writes, and then as an export."""
    container: dict[str, Any] = {"epoch": 1, "optimizer_generator": {"state": {0: {"exp_avg": torch.zeros(1)}}}}
    for name, tensor in case.weights.items():
        network, _, rest = name.partition(".")
        container.setdefault(network, {})[rest] = tensor.float()
    torch.save(container, file := case.scratch / "ckpt_base.pth.tar")
    return import_checkpoint(file, case.scratch / "export", topology=case.folder / "io.safetensors")


def batch_of(case: Case, model: Portrait) -> dict[str, Tensor]:
    """Each row as a person with two frames and a stored identity, read as training reads them."""

    def frame(role: str, row: int) -> Frame:
        picture = PIL.Image.fromarray(case.io[f"{role}_picture"][row].permute(1, 2, 0).numpy())
        return Frame(role, lambda: (picture, case.io[f"{role}_landmarks"][row].numpy()))

    people = []
    for row, identity in enumerate(case.io["identity"]):
        np.save(file := case.scratch / f"src_{row}_id.npy", identity[None].numpy())
        people.append(Person(str(row), [frame("source", row), frame("driving", row)], identity=file))
    gallery = gallery_for(model, people)
    return model.collate([gallery.pair(row, 0, 1) for row in range(len(people))])


def network_outputs(model: Portrait, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `generate` makes, and what its networks took and gave on the way."""
    made, calls = model.generator, {}
    watched = [made, made.warp.motion, made.warp.occlusion, made.source, made.decoder]
    for module in (*watched, made.decoder.seed, made.decoder.blocks[0]):
        module.register_forward_hook(lambda module, inputs, output: calls.update({module: (inputs, output)}))
    picture = model.generate(batch)
    (flow, warped, result), conditions = calls[made][1], calls[made.decoder][0][0]
    return {
        "motion_code": calls[made.warp.motion][1],
        "flow": flow,
        "grid": corner_grid(flow).permute(0, 2, 3, 1),
        "occlusion": calls[made.warp.occlusion][1].sigmoid(),
        "source_features_32": calls[made.source][1][0],
        "condition_32": conditions[0],
        "guides_64": conditions[1][:, -GUIDES:],
        "seed": calls[made.decoder.seed][1],
        "first_block": calls[made.decoder.blocks[0]][1],
        "warped": warped,
        "prediction": result,
        "picture": picture,
    }


def pooled(made: list[Tensor], real: list[Tensor], mask: Tensor) -> Tensor:
    """The authors divide a region's error by its area in the whole batch. Ours does so if the batch is one picture."""

    def stacked(pictures: Tensor) -> Tensor:
        return torch.cat(list(pictures), dim=1)[None]

    return region_term([*map(stacked, made)], [*map(stacked, real)], stacked(mask))


def losses(export: Path, model: Portrait, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Both phases of a step of the full stage. The cases have no perceptual terms, which need VGG-19."""
    config = replace(model.config, stage="full", adversarial_weight=1, warp_weight=0, perceptual_weight=0)
    model = tl.load(export, into=Portrait(config, Topology.face_mesh()))
    with at(Progress(1, 1, 0, len(batch["picture"]))), mock.patch(f"{Portrait.__module__}.region_term", pooled):
        loss, critic = model.loss(batch), model.critic_loss(batch)
    found = {theirs: model.term_weights()[ours] * loss.logs[ours] for theirs, ours in TERMS.items()}
    return found | {"loss_disc_gan": critic.value, "critic_scores": model.verdicts(batch["picture"] / 255)[0][-1]}


def compare(case: Case) -> Iterator[Comparison]:
    model = tl.load(export := imported(case))
    batch, theirs = batch_of(case, model), case.io | {"picture": case.io["prediction"].clamp(0, 1)}
    ours = {"source_lines": batch["source_lines"], "driving_lines": batch["lines"]}
    ours["eye_mask"], ours["mouth_mask"] = model.regions(batch["landmarks"])
    with torch.no_grad():
        ours |= network_outputs(model, batch)
        ours |= losses(export, model, batch) if "critic_scores" in theirs else {}
    for name, value in ours.items():
        yield Comparison(name, value, theirs[name], absolute=case.tolerance())


def published(layout: dict[str, list[int]], name: str) -> None:
    with torch.device("meta"):
        convert({key: torch.empty(shape) for key, shape in layout.items()}, Topology.face_mesh(), name)
