"""A case of reference outputs, and the comparison of one of its outputs with ours."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor


class Case:
    """A small network of a method's authors, with inputs and what their code computes from them.

    Its `folder` holds `case.json`, `weights.safetensors` and `io.safetensors`. `scratch` is an empty folder to work in.
    """

    def __init__(self, folder: Path, scratch: Path) -> None:
        self.folder, self.scratch = folder, scratch
        self.about = json.loads((folder / "case.json").read_bytes())
        self.weights, self.io = load_file(folder / "weights.safetensors"), load_file(folder / "io.safetensors")

    def tolerance(self, word: str = "") -> float:
        """The number that the case's sentence about tolerances gives before `word`, or else its first."""
        sentence = self.about.get("tolerance") or self.about["suggested_tolerance"]
        before, found, _ = sentence.partition(word) if word else (sentence, "all", "")
        if not found or not (numbers := re.findall(r"\d+(?:\.\d+)?e-\d+|\d*\.\d+", before)):
            raise ValueError(f"{self.folder / 'case.json'} gives no tolerance for {word or 'its outputs'}.")
        return float(numbers[-1 if word else 0])


@dataclass
class Comparison:
    """Our value of an output beside theirs, with either an `absolute` or a `relative` tolerance for each element."""

    name: str
    ours: Tensor
    theirs: Tensor
    absolute: float | None = None
    relative: float | None = None

    def __post_init__(self) -> None:
        if (self.absolute is None) == (self.relative is None):
            raise ValueError(f"{self.name} needs one tolerance, either absolute or relative.")

    @property
    def tolerance(self) -> float:
        return self.absolute or self.relative or 0.0

    @property
    def error(self) -> float:
        """The largest error. It is infinite if the shapes differ, or if there is nothing to compare."""
        ours, theirs = (torch.as_tensor(value).detach().double() for value in (self.ours, self.theirs))
        if ours.shape != theirs.shape or not ours.numel():
            return math.inf
        errors = (ours - theirs).abs()
        if self.relative is not None:
            errors = (errors / theirs.abs()).where(errors != 0, 0)
        return float(errors.max())

    @property
    def passes(self) -> bool:
        return self.error <= self.tolerance  # which a NaN is not
