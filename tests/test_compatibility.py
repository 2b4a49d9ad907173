"""What a release has promised: its signatures and flags, and that its runs open and resume.

After adding a public name, argument or flag, record it with `python tests/test_compatibility.py`.
"""

import ast
import inspect
import json
import re
import shutil
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from io import StringIO
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import trainlab as tl
from trainlab.builtin import BUILTINS
from trainlab.cli.main import USAGE, main
from trainlab.cli.starters import starters

TESTS = Path(__file__).parent
ROOT, RECORD = TESTS.parent, TESTS / "public.json"
# What the manual offers outside its tables of blocks and parts.
ALSO_OFFERED = """
blocks.metrics.RunningGaussian.add blocks.metrics.RunningGaussian.result
recipes.segmentation.diffusion.Diffusion.from_betas recipes.segmentation.importing.with_encoders
recipes.text.recipe.TextModel.sample recipes.text.schedules.Schedule
recipes.text.modes.FlexMDM recipes.text.modes.MDM recipes.text.modes.Autoregressive
recipes.image.recipe.FlowInOne.generate_latents recipes.image.drawing.draw_prompt
recipes.portrait.generator.Outputs recipes.portrait.scoring.personalise
""".split()  # noqa: SIM905
# The classes of what a user's code is given. Their fields are promised, but not their names or modules.
HANDED_OVER = {
    "tl.progress()": "engine.contract.recipe.Progress",
    "tl.Run.replay()": "engine.session.replay.Replay",
    "tl.Run.previews()": "engine.contract.previews.SavedPreview",
    "segmentation's prediction": "recipes.segmentation.objective.Prediction",
    "text's prediction": "recipes.text.modes.Prediction",
    "speech's prediction": "recipes.speech.recipe.Prediction",
    "image's prediction": "recipes.image.recipe.Prediction",
}


def arguments_of(thing):
    """Those that may be given by position come first, in order; the rest start with *. A constant has none."""
    if not callable(thing) or thing is tl.RunFailed:
        return []
    return [
        {p.KEYWORD_ONLY: "*", p.VAR_POSITIONAL: "*…", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        + (p.name if p.default is p.empty else f"{p.name}={re.sub(r'<.*>', '…', repr(p.default))}")
        for p in inspect.signature(thing).parameters.values()
        if p.name[0] != "_"
    ]


def names_under_tl():
    found = {}
    for name in (name for name in dir(tl) if name[0] != "_"):
        found[f"tl.{name}"] = arguments_of(thing := getattr(tl, name))
        ours = [base for base in getattr(thing, "__mro__", ()) if base.__module__.startswith("trainlab.")]
        for member in (member for base in ours for member in vars(base) if member[0] != "_"):
            value = inspect.getattr_static(thing, member)
            if isinstance(value, property) or inspect.isroutine(value) or thing is tl.Recipe:
                found[f"tl.{name}.{member}"] = arguments_of(getattr(thing, member))
    return found


def fields_handed_over():
    found = {}
    for title, name in HANDED_OVER.items():
        cls = resolve_name(f"trainlab.{name}")
        properties = [member for member, value in vars(cls).items() if isinstance(value, property)]
        found |= {f"{title}.{one}": [] for one in (*inspect.signature(cls).parameters, *properties) if one[0] != "_"}
    return found


def sections_of(page):
    return re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)[1:]


def names_in_table(section):
    return re.findall(r"^\| `(\w+)\(", section, flags=re.MULTILINE)


def blocks():
    return [
        f"{section.split('`')[1]}.{name}" for section in sections_of("blocks.md") for name in names_in_table(section)
    ]


def parts_of(recipe):
    """A recipe's config, importer and class, and the methods that its page offers for replacing."""
    package = f"trainlab.recipes.{recipe}"
    cls = f"{package}.recipe.{BUILTINS[recipe].class_name}"
    (section,) = (section for section in sections_of(f"{recipe}.md") if section.startswith("Changing the method"))
    methods = [f"{cls}.{name}" for name in (*names_in_table(section), "collate")]
    return [f"{package}.config.Config", f"{package}.importing.import_checkpoint", cls, *methods]


def imported_by_starters():
    """What the notebooks and the project that `trainlab new` writes import from trainlab's modules."""
    sources = [file.read_text() for file in sorted(ROOT.glob("template/*/*.py"))]
    for notebook in (*starters().values(), *sorted(ROOT.glob("template/nbs/*.ipynb"))):
        cells = json.loads(notebook.read_text())["cells"]
        sources += ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    imports = (node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom))
    names = (f"{node.module}.{alias.name}" for node in imports for alias in node.names)
    return [name for name in names if name.startswith("trainlab.") and ".commands." not in name]


def flags_in_help(*words):
    with redirect_stdout(text := StringIO()), suppress(SystemExit):
        main([*map(str, words), "--help"])
    assert text.getvalue().startswith("usage: "), words
    return sorted({f"*{flag}" for flag in re.findall(r"^  (--[\w-]+)", text.getvalue(), flags=re.MULTILINE)})


def commands_of(recipe):
    """A recipe's `commands` module, the verbs that call it, and the names of its presets."""
    module = import_module(f"trainlab.recipes.{recipe}.commands")
    presets = import_module(f"trainlab.recipes.{recipe}.config").presets
    found = {f"{recipe}'s preset {name}": [] for name in (*presets.current(), *presets.released())}
    for name in ("experiment", "check", "prepare"):
        if hasattr(module, name):
            verb = name.replace("experiment", "train")
            found[f"{recipe}.{name}"] = arguments_of(getattr(module, name))
            found[f"trainlab {verb} {recipe}"] = flags_in_help(verb, recipe)
    for name, verb in (("evaluate", "eval"), ("sample", "sample")):
        found[f"{recipe}.{name}"] = arguments_of(getattr(module, name))
        found[f"trainlab {name} ({recipe})"] = flags_in_help(verb, TESTS / "format-1" / recipe / "export")
    return found | {f"trainlab import {recipe}": flags_in_help("import", recipe)}


def own_experiment():
    """A user's function without arguments, so that the command shows only its own flags."""
    return Line(), POINTS, POINTS


def other_commands():
    run, function = TESTS / "format-1" / "line", "test_compatibility:own_experiment"
    found = {f"trainlab {verb} (your own)": flags_in_help(verb, function) for verb in ("train", "check")}
    found["trainlab evaluate (your own)"] = flags_in_help("eval", run, "--recipe", function)
    found |= {f"trainlab {verb}": flags_in_help(verb, run) for verb in ("watch", "report")}
    found |= {f"trainlab {verb}": flags_in_help(verb) for verb in ("new", "cache", "doctor")}
    return found | {f"trainlab new {name}": [] for name in starters()}


def promised():
    return {name: text.split(" | ") if text else [] for name, text in json.loads(RECORD.read_text()).items()}


def public():
    """All that is promised today. A recorded name stays so even if no page or starter uses it any longer."""
    found = names_under_tl() | fields_handed_over() | other_commands()
    names = [*blocks(), *imported_by_starters(), *(f"trainlab.{name}" for name in ALSO_OFFERED)]
    names += [name for name in promised() if name.startswith("trainlab.")]
    for recipe in BUILTINS:
        found |= commands_of(recipe)
        names += parts_of(recipe)
    return dict(sorted((found | {name: arguments_of(resolve_name(name)) for name in names}).items()))


def still_fits(old, new):
    """Whether every call that the `old` arguments allowed means the same under the `new` ones."""
    by_position = [argument for argument in old if argument[0] != "*"]
    are_optional = all("=" in argument or argument.startswith(("*--", "*…", "**")) for argument in {*new} - {*old})
    return new[: len(by_position)] == by_position and {*old} <= {*new} and are_optional


def broken_promises(now):
    return [name for name, old in promised().items() if name not in now or not still_fits(old, now[name])]


def test_signatures_and_flags_have_only_grown():
    assert broken_promises(now := public()) == []
    assert now == promised(), "record the additions; see the top"


def test_the_record_has_every_verb():
    recorded = {name.split()[1].replace("evaluate", "eval") for name in promised() if name.startswith("trainlab ")}
    assert recorded == set(re.findall(r"^  trainlab (\w+)", USAGE, flags=re.MULTILINE))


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
    if broken := broken_promises(today := public()):
        sys.exit(f"Nothing was recorded, because these have changed or are gone: {', '.join(broken)}")
    RECORD.write_text(json.dumps({name: " | ".join(new) for name, new in today.items()}, indent=1) + "\n")
