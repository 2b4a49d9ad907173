"""FlexMDM and its two baselines: the corrupted rows, the logits, the gaps and the losses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from omegaconf import OmegaConf
from torch import Tensor

import trainlab as tl
from trainlab.recipes.text.importing import convert, import_checkpoint
from trainlab.recipes.text.modes import Prediction
from trainlab.recipes.text.recipe import TextModel

from .cases import Case, Comparison


def container_of(case: Case) -> dict[str, Any]:
    """The case as the authors' training saves it. Where there is an average, the live weights are all zero."""
    sizes, process = case.about["sizes"], case.about.get("process", {})
    interpolant = dict(max_length=sizes["max_length"], pad_token=sizes["pad_id"], mask_token=sizes["mask_id"])
    for name in {"insert_schedule", "unmask_schedule"} & process.keys():
        interpolant[name] = process[name] if isinstance(process[name], dict) else {"type": process[name]}
    training = {"only_embed_insert": process["network_time"] != "t"} if "insert_schedule" in process else {}
    config = OmegaConf.create({"model": {"n_heads": sizes["heads"]}, "interpolant": interpolant, "training": training})
    if not process:
        return {"config": config, "state_dict": {f"model.{name}": value for name, value in case.weights.items()}}
    weights = {f"model._orig_mod.{name}": value for name, value in case.weights.items()}
    average = {name: value for name, value in weights.items() if not name.endswith("inv_freq")}
    live = weights | {name: torch.zeros_like(value) for name, value in average.items()}
    return {"config": config, "hyper_parameters": {"config": config}, "state_dict": live, "ema_params": average}


def training_pass(recipe: TextModel, clean: Tensor, io: dict[str, Tensor]) -> tuple[tl.Loss, Prediction, Any]:
    """The recipe's loss with the case's times and draws, its prediction, and the time that the network saw."""
    batch = recipe.collate([row[row != recipe.specials.pad].tolist() for row in clean])
    draws = [io[name].double() for name in ("insert_uniform", "unmask_uniform") if name in io]

    def uniform(*shape: Any, **_: Any) -> Tensor:
        shape = tuple(shape[0]) if isinstance(shape[0], tuple) else shape
        return torch.ones(shape) if len(shape) == 1 else torch.stack(draws)[..., : shape[-1]].reshape(shape)

    with (
        patch.object(recipe, "draw_times", lambda count: (io["t"].double(), torch.ones(count))),
        patch.object(recipe, "loss_terms", wraps=recipe.loss_terms) as terms,
        patch.object(recipe.net, "forward", wraps=recipe.net.forward) as network,
        patch("torch.rand", uniform),
    ):
        return recipe.loss(batch), terms.call_args.args[1], network.call_args.args[2]


def with_conventions(recipe: TextModel, **changes: Any) -> TextModel:
    other = TextModel(replace(recipe.config, **changes), recipe.tokenizer)
    other.load_state_dict(recipe.state_dict())
    return other.eval()


@torch.no_grad()
def compare(case: Case) -> Iterator[Comparison]:
    torch.save(container_of(case), file := case.scratch / "last.ckpt")
    recipe = tl.load(import_checkpoint(file, case.scratch / "imported", tokenizer="ids"))
    io, sizes, pad = case.io, case.about["sizes"], recipe.specials.pad
    their_ids = torch.tensor([*recipe.tokenizer.numbers, sizes["pad_id"], sizes["mask_id"]])
    our_ids = their_ids.argsort()
    absolute, relative = case.tolerance("logits"), case.tolerance("losses")
    loss, prediction, tau = training_pass(recipe, clean := our_ids[io["clean"]], io)
    losses = {"loss": loss.value}

    if recipe.mode.causal:  # training skips the padding, whose logits the case has too
        everywhere = recipe.run_network(clean, clean >= 0, None).logits(clean >= 0, recipe.vocabulary)
        yield Comparison("logits", everywhere[:, our_ids], io["logits"].flatten(0, 1), absolute=absolute)
    else:
        tokens, columns = widened(prediction.tokens, sizes["max_length"], pad), io["tokens"].shape[1]
        yield Comparison("tokens", their_ids[tokens], io["tokens"], absolute=0)
        masked = widened(prediction.where, columns)
        yield Comparison("targets", their_ids[prediction.targets], io["targets"][masked], absolute=0)
        real = prediction.tokens != pad if recipe.mode.inserts else prediction.tokens >= 0
        logits = prediction.hidden.logits(real, recipe.vocabulary)[:, our_ids]
        yield Comparison("logits", logits, io["logits"][widened(real, columns)], absolute=absolute)
        ours = training_pass(with_conventions(recipe, special_logits=False, pool_count_loss=False), clean, io)[0].logs
        losses |= {"unmask_loss": loss.logs["unmask"], "unmask_loss_without_specials": ours["unmask"]}
    trained_on = io["logits"][widened(prediction.where, io["logits"].shape[1])]
    yield Comparison("logits in the loss", prediction.logits[:, our_ids], trained_on, absolute=absolute)

    if (gaps := prediction.gaps) is not None:
        where = widened(gaps.where, io["gaps"].shape[1])
        yield Comparison("tau", tau, io["tau"], absolute=absolute)
        yield Comparison("lengths", where.sum(dim=1) - 1, io["lengths"], absolute=0)
        yield Comparison("gaps", gaps.true, io["gaps"][where], absolute=0)
        yield Comparison("expected_gaps", gaps.expected, io["expected_gaps"][where], relative=relative)
        if "count_logits" in io:
            yield Comparison("count_logits", gaps.count_logits, io["count_logits"][where], absolute=absolute)
        losses |= {"insert_loss": loss.logs["insert"], "insert_loss_per_gap": ours["insert"]}
    for name in (name for name in io if "loss" in name):
        yield Comparison(name, losses[name], io[name], relative=relative)


def widened(rows: Tensor, columns: int, value: int = 0) -> Tensor:
    """Our rows are only as wide as the longest needs, and the authors' always have the maximum length."""
    return torch.nn.functional.pad(rows, (0, columns - rows.shape[1]), value=value)


def published(layout: dict[str, list[int]], name: str) -> None:
    tensors = {key: torch.empty(shape, device="meta") for key, shape in layout.items()}
    convert(tensors, name, tokenizer="ids")
