"""Count the GPU memory that the image recipe's `paper` preset needs, without a GPU and without downloads.

    python benchmarks/memory.py

Fake tensors have shapes and types but no data, so the full-size model can make a training step on any machine.
We add up the tensors that are alive at each moment. That leaves out what a GPU needs beyond them:
CUDA's context, the kernels' workspaces, and the gaps in its allocator.
"""

import weakref
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from diffusers import AutoencoderKL
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import JanusVisionConfig, JanusVisionModel
from transformers.models.janus.modeling_janus import JanusVisionAlignerMLP

from trainlab.engine.contract.borrowing import autocast
from trainlab.recipes.image.config import Config, preset_for
from trainlab.recipes.image.frozen import Frozen
from trainlab.recipes.image.recipe import FlowInOne


class LiveTensors(TorchDispatchMode):
    """Follows the bytes in all tensors that are made inside it. PyTorch's `MemTracker` is too slow for this model."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def _free(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operation(*arguments, **options or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)  # a view shares the storage of its base, and adds nothing
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result


def frozen_parts(config: Config) -> Frozen:
    """Janus-Pro's vision tower and Stable Diffusion's autoencoder, built at their published sizes."""
    sizes = JanusVisionConfig()
    janus = SimpleNamespace(vision_model=JanusVisionModel(sizes), aligner=JanusVisionAlignerMLP(sizes))
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 4, up_block_types=["UpDecoderBlock2D"] * 4)
    vae = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
    with (
        mock.patch("trainlab.blocks.vision.from_pretrained", return_value=janus),
        mock.patch("trainlab.blocks.vision.model_file", side_effect=FileNotFoundError),
        mock.patch("trainlab.recipes.image.autoencoders.from_pretrained", return_value=vae),
    ):
        return Frozen(config)


def blank_batch(config: Config, rows: int) -> dict[str, torch.Tensor]:
    sides = {"view": config.embedder_size, "input": config.image_size, "target": config.image_size}
    pictures = {name: torch.zeros(rows, 3, side, side, dtype=torch.uint8) for name, side in sides.items()}
    return pictures | {"uses_source": torch.ones(rows, dtype=torch.bool), "skipped": torch.zeros(rows)}


def count() -> dict[str, float]:
    """Gigabytes at the peak of a microbatch that is not the first, when gradients and Adam's state already exist."""
    config, settings = preset_for("paper", {})
    with FakeTensorMode():
        with mock.patch(
            "torch.nn.init._no_grad_trunc_normal_", lambda tensor, *_, **__: tensor
        ):  # which reads its draws
            recipe = FlowInOne(config, frozen_parts(config))
        trained = [parameter for parameter in recipe.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        (optimizer := recipe.optimizers(settings["lr"])).step()
        lasting = {
            "weights": trained,
            "gradients": [parameter.grad for parameter in trained],
            "optimiser": [value for state in optimizer.state.values() for value in state.values()],
            "averages": [torch.empty_like(parameter) for _ in settings["ema"] for parameter in trained],
            "frozen parts": list(recipe.frozen.state_dict().values()),
        }
        with LiveTensors([tensor for tensors in lasting.values() for tensor in tensors]) as live:
            with autocast(settings["precision"], torch.device("cpu")):
                loss = recipe.loss(blank_batch(config, settings["micro_batch"])).value
            loss.backward()
    sizes = {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in lasting.items()}
    sizes["activations and autocast's weights"] = live.peak
    return {name: size / 1e9 for name, size in (sizes | {"total": sum(sizes.values())}).items()}


if __name__ == "__main__":
    for name, gigabytes in count().items():
        print(f"{gigabytes:5.1f} GB  {name}")
