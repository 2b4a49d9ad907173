"""What a release has promised: its signatures and flags, and that its runs open and resume.

After adding a public name, argument or flag, record it with `python tests/test_compatibility.py`.
"""

import inspect
import json
import re
import shutil
from contextlib import redirect_stdout, suppress
from importlib import import_module
from io import StringIO
from pathlib import Path

import pytest
import torch

import trainlab as tl
from trainlab.cli.main import main
from trainlab.cli.options import options_of

RECORD = Path(__file__).with_name("public.json")
BLOCKS_PAGE = Path(__file__).parents[1] / "docs" / "blocks.md"  # its tables say which blocks are supported
RECIPES = ("segmentation", "text", "speech", "image", "portrait")


def arguments_of(function):
    """Those that may be given by position come first, in order; the rest start with *."""
    return [
        {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "*…", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        + (p.name if p.default is p.empty else f"{p.name}={re.sub(r'<.*>', '…', repr(p.default))}")
        for p in inspect.signature(function).parameters.values()
    ]


def flags_in_help(*words):
    with redirect_stdout(text := StringIO()), suppress(SystemExit):
        main([*words, "--help"])
    return sorted({f"*{flag}" for flag in re.findall(r"^  (--[\w-]+)", text.getvalue(), flags=re.MULTILINE)})


def public():
    found = {}
    for name in (name for name in dir(tl) if name[0] != "_"):
        thing = getattr(tl, name)
        found[f"tl.{name}"] = [] if name == "RunFailed" else arguments_of(thing)
        ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("trainlab.")]
        for member, value in (item for base in ours for item in vars(base).items()):
            if member[0] != "_" and (isinstance(value, property) or inspect.isroutine(value)):
                found[f"tl.{name}.{member}"] = (
                    [] if isinstance(value, property) else arguments_of(getattr(thing, member))
                )
    for section in re.split(r"^## ", BLOCKS_PAGE.read_text(), flags=re.MULTILINE)[1:]:
        module = import_module(section.split("`")[1])
        for name in re.findall(r"^\| `(\w+)\(", section, flags=re.MULTILINE):
            found[f"{module.__name__}.{name}"] = arguments_of(getattr(module, name))
    for recipe in RECIPES:
        found[f"trainlab import {recipe}"] = flags_in_help("import", recipe)
        commands = import_module(f"trainlab.recipes.{recipe}.commands")
        for name in (
            name for name in ("experiment", "check", "prepare", "evaluate", "sample") if hasattr(commands, name)
        ):
            found[f"{recipe}.{name}"] = arguments_of(getattr(commands, name))
            if name in ("evaluate", "sample"):
                found[f"trainlab {name} ({recipe})"] = [
                    f"*{o.flag}" for o in options_of(getattr(commands, name), ["run", "into"]).values()
                ]
            else:
                verb = name.replace("experiment", "train")
                found[f"trainlab {verb} {recipe}"] = flags_in_help(verb, recipe)
    return found | {"trainlab new": flags_in_help("new")}


def test_signatures_and_flags_have_only_grown():
    now, promised = public(), json.loads(RECORD.read_text())
    for name, text in promised.items():
        old, new = text.split(" | ") if text else [], now[name]
        by_position = [argument for argument in old if argument[0] != "*"]
        assert new[: len(by_position)] == by_position and set(old) <= set(new), name
        assert all("=" in argument or "--" in argument for argument in set(new) - set(old)), name
    assert {name: " | ".join(new) for name, new in now.items()} == promised, "record the additions; see the top"


class Line(tl.Recipe):
    """The recipe of tests/format-N/line, which trained it with `SETTINGS` and stopped at step 5. Do not edit it."""

    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor([0.5, -0.5]))

    def loss(self, batch):
        return (batch @ self.slope - batch.sum(dim=1) + 0.1 * torch.randn(len(batch))).square().mean()

    def previews(self, batch):
        return {"slope": tl.Text(f"{self.slope[0]:.2f}")}


POINTS = torch.arange(20.0).view(10, 2) / 10
SETTINGS = dict(
    steps=8, batch_size=4, lr=0.1, ema=0.5, schedule="cosine", keep=0, valid_every=2, sample_every=4, save_every=4
)


def test_a_run_in_format_1_opens_and_resumes(tmp_path):
    run = tl.Run(shutil.copytree(Path(__file__).with_name("format-1") / "line", tmp_path / "old"))
    assert (run.status, run.step, list(run.history.index)) == ("stopped", 5, [1, 2, 3, 4, 5])
    assert run.previews()[0].path.read_text().strip() == f"{run.load(4, into=Line()).slope[0]:.2f}"
    resumed, fresh = (tl.fit(Line(), POINTS, POINTS, out=out, **SETTINGS) for out in (run.path, tmp_path / "new"))
    for ema in (None, 0.5):
        torch.testing.assert_close(resumed.weights(ema=ema), fresh.weights(ema=ema))
    assert resumed.history["train/loss"].tolist() == pytest.approx(fresh.history["train/loss"].tolist(), rel=1e-4)


def adapter():
    """The module of tests/format-3, with frozen and tied weights. Do not edit it, or the three things after it."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))
    for number, parameter in enumerate(layers.parameters()):
        parameter.data = (torch.arange(parameter.numel()) + number).sin().view_as(parameter)
    layers[0].requires_grad_(False)
    layers[2].weight = layers[1].weight
    return layers


def copying_error(model, batch):
    return (model(batch) - batch).square().mean()


def points():
    yield from POINTS


def fit_adapter(out, steps):
    settings = dict(loss=copying_error, batch_size=4, lr=0.1, ema=0.5, keep=0)
    return tl.fit(adapter(), points, {"all": POINTS}, out=out, steps=steps, **settings)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_run_in_format_3_and_its_export_in_format_2_open(tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format-3"), tmp_path / "old")
    recorded = tl.Run(stored / "adapter").latest["valid/all/loss"]
    for model in (tl.Run(stored / "adapter").load(into=adapter()), tl.load(stored / "export", into=adapter())):
        assert copying_error(model, POINTS).item() == pytest.approx(recorded)
    resumed, fresh = (fit_adapter(out, steps=8) for out in (stored / "adapter", tmp_path / "new"))
    torch.testing.assert_close(resumed.weights(ema=0.5), fresh.weights(ema=0.5))
    assert resumed.checkpoints == [4, 8] and len(list(stored.glob("adapter/checkpoints/base-*"))) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_sharded_run_in_format_3_opens_and_resumes_on_one_process(tmp_path):
    run = tl.Run(shutil.copytree(Path(__file__).with_name("format-3") / "sharded", tmp_path / "old"))
    assert copying_error(run.load(into=adapter()), POINTS).item() == pytest.approx(run.latest["valid/loss"])
    settings = dict(loss=copying_error, steps=8, batch_size=4, micro_batch=2, lr=0.1, ema=0.5, keep=0)
    resumed, fresh = (tl.fit(adapter(), POINTS, POINTS, out=out, **settings) for out in (run.path, tmp_path / "new"))
    torch.testing.assert_close(resumed.weights(ema=0.5), fresh.weights(ema=0.5))


if __name__ == "__main__":
    RECORD.write_text(json.dumps({name: " | ".join(new) for name, new in public().items()}, indent=1) + "\n")
