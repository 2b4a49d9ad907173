"""Make the runs, exports and prepared data that pin a release. All the data is generated.

    python tests/pinning.py /tmp/format-N

Run it once the release has its version number, and in such a folder, since runs record their paths. The result is
copied to tests/format-N once, and never made again. Each `expected.json` holds the commands that were run and what
the release answered, which `test_releases.py` expects of every later one.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stdout
from functools import partial
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pinned_runs
import soundfile

import trainlab as tl
from trainlab.cli.main import main

STOP = 2
CLASSES = dict(segmentation="Segmentation", text="TextModel", speech="Speech", image="FlowInOne", portrait="Portrait")
TRAIN = {
    "segmentation": "--image-size 16 --width 4 --multipliers 1 --latent-widths 2 --respacing 2 --ema 0.5",
    "text": "--data short-brackets --max-length 16 --width 8 --blocks 1 --heads 2 --local-heads 1 --condition 4 "
    "--sample-steps 4",
    "speech": "--data prepared --bins 13 --width 16 --heads 2 --depths 0,1,0,1,0 --sample-steps 2",
    "image": "--embedder random --embedder-layer 0 --embedder-size 16 --image-size 16 --synthetic-pairs 16 "
    "--encoder-width 8 --encoder-heads 2 --encoder-hidden 8 --tower-width 4 --widths 8,4 --depths 1,1 --heads 2 "
    "--encoder-tokens 1 --sample-steps 2",
    "portrait": "--steps 5 --image-size 32 --motion-widths 2,2 --code 2 --warp-widths 2,2 --warp-ups 1 --hidden 2 "
    "--critic-widths 2,2 --source-widths 2,2,2,2 --decoder-widths 2,2,2,2 --identity random --identity-layer 0 "
    "--identity-size 16 --identity-width 2 --perceptual random --perceptual-layers 0 --inner-steps 1 --support 2",
}
EVALUATE = {
    "segmentation": "eval run --samples 2 --limit 4",
    "text": "eval run --samples 2 --draws 2 --limit 8",
    "speech": "eval run --data prepared --split all --samples 1 --limit 4",
    "image": "eval run --limit 4",
    "portrait": "eval run/stages/full --limit 4",
}
PREPARE = {
    "text": "--data sources/lines.txt --max-length 16",
    "speech": "--data sources/clips.tsv --bins 13 --clusters 4",
    "image": "--data sources/pairs --no-cache",
}
# What an import would set. The demos do not, so the same weights are trained and scored with these too.
AS_AUTHORS = {
    "segmentation": "--target noise --sampler ddpm --temperature 1",
    "text": "--special-logits --floor-gaps --no-stretch-geometric --unmask-schedule geometric --gap-head count "
    "--pool-count-loss --no-fade-gaps",
    "speech": "--raw-references --fill-references --norm-groups authors --no-trunk-dropout --frame-count authors",
    "image": "--no-standardise-features --unbiased-norms --no-clamp-log-variance --exact-gelu --stretch-times "
    "--framing both --no-exp-scale",
    "portrait": "--stage full --output-range clipped --flow-grid corners --guides interpolated --boxes truncated "
    "--line-style opencv --no-unit-identity",
}


def command(words):
    with redirect_stdout(printed := StringIO()):
        status = main([*words.split(), "--json"])
    assert status == 0, printed.getvalue()
    return json.loads(printed.getvalue())


@contextmanager
def stopping_at(step, recipe):
    """Ask the run in the current folder to stop at `step`; of the portrait recipe's stages, the second."""
    out = Path("run/stages/full" if recipe == "portrait" else "run").absolute()
    cls = getattr(import_module(f"trainlab.recipes.{recipe}.recipe"), CLASSES[recipe])
    original = cls.after_step

    def after_step(self, notes):
        original(self, notes)
        if tl.progress().step == step and (out / "run.json").exists() and tl.Run(out).status == "running":
            tl.Run(out).stop()

    with mock.patch.object(cls, "after_step", after_step):
        yield out


def write_sources(folder):
    folder.mkdir()
    (folder / "lines.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}\n" for n in range(60)))
    for n in range(12):
        soundfile.write(folder / f"{n}.wav", np.sin(np.arange(2400) ** 1.1 * (0.05 + n / 100)) / 2, 8000)
    (folder / "clips.tsv").write_text("path\tspeaker\n" + "".join(f"{n}.wav\t{n % 2}\n" for n in range(12)))
    for side, brightness in (("input", 255), ("output", 128)):
        (folder / "pairs" / side).mkdir(parents=True)
        for n in range(6):
            pixels = np.tri(16, k=-n, dtype=np.uint8) * brightness
            PIL.Image.fromarray(pixels).save(folder / "pairs" / side / f"{n}.png")


@contextmanager
def in_a_copy():
    with tempfile.TemporaryDirectory() as copy, chdir(shutil.copytree(".", copy, dirs_exist_ok=True)):
        yield


def answered(words):
    return {"command": words, "result": {name: value for name, value in command(words).items() if name != "data"}}


def one_step(words, out):
    words = f"{words} --steps 1 --batch-size 2 --out {out}"
    return {"command": words, "loss": command(words)["metrics"]["train/loss"]}


def pin_recipe(recipe):
    """Fill the current folder, and return what is expected of it."""
    train = f"train {recipe} {TRAIN[recipe]}"
    expected = {"train": f"{train} --batch-size 2 --log-every 1 --out run"}
    if recipe in PREPARE:
        write_sources(Path("sources"))
        command(f"prepare {recipe} {PREPARE[recipe]} --out prepared")
        shutil.rmtree("sources")
        expected["check"] = command(f"check {recipe} --data prepared")
        with in_a_copy():
            expected["on_prepared"] = one_step(f"{train} --data prepared", "from-prepared")
    with stopping_at(STOP, recipe) as out:
        command(expected["train"])
    tl.Run(out).export("export")
    expected["eval"] = answered(EVALUATE[recipe])
    with in_a_copy():
        expected["as_authors"] = one_step(f"{train} --init-from export {AS_AUTHORS[recipe]}", "as-authors")
        expected["as_authors"]["eval"] = answered(re.sub(r"run\S*", "as-authors", EVALUATE[recipe]))
        with stopping_at(STOP + 2, recipe) as out:
            command(expected["train"])
        expected["losses"] = tl.Run(out).history["train/loss"].tolist()
    for copy_of_the_start in Path("run").rglob("initial.safetensors"):  # a run needs none, and they take room
        copy_of_the_start.unlink()
    return expected


def figures_of(run):
    """What training computed: the history without its timings, and a sum of each of the last weights."""
    columns = {name: values.dropna() for name, values in run.history.items() if not name.startswith("speed/")}
    history = {name: {str(step): float(value) for step, value in values.items()} for name, values in columns.items()}
    choices = {"raw": {}} | ({"post-hoc": {"ema_length": 0.1}} if run.settings["ema_snapshots"] else {})
    weights = {
        title: {name: tensor.double().abs().sum().item() for name, tensor in run.weights(**choice).items()}
        for title, choice in choices.items()
    }
    standing = {"status": run.status, "step": run.step, "checkpoints": run.checkpoints}
    return standing | {"history": history, "weights": weights}


def records_of(run):
    """What else a run tells of itself."""
    previews = {preview.name: [preview.path.name, preview.caption] for preview in run.previews()}
    forked_at = run.parent and run.parent["step"]
    return {"reason": run.reason, "changes": run.changes, "previews": previews, "forked_at": forked_at}


def pin_import():
    from test_text_research import their_checkpoint, their_tensors

    with tempfile.TemporaryDirectory() as folder:
        tl.import_checkpoint("text", their_checkpoint(Path(folder, "last.ckpt"), their_tensors()), "export")
    Path("ids.txt").write_text("1 2 3\n4 4\n2 1 4 3 3\n" * 10)
    return {"eval": answered("eval export --data ids.txt --samples 4 --sample-steps 4 --draws 2")}


def pin_program(program):
    expected = pin_import() if program is pinned_runs.imported else {}
    run = program()
    expected |= {"figures": figures_of(run), "records": records_of(run)}
    with in_a_copy():
        return expected | {"resumed": figures_of(program())}


def pin_launch():
    return {"latest": tl.launch(pinned_runs.own_loop, pinned_runs.POINTS[:4], 0.5, out="run", steps=3).latest}


def pin_all(home):
    pins = {recipe: partial(pin_recipe, recipe) for recipe in TRAIN} | {"launched": pin_launch}
    for name, pin in (pins | {name: partial(pin_program, one) for name, one in pinned_runs.PROGRAMS.items()}).items():
        (folder := home / name).mkdir(parents=True)
        with chdir(folder):
            Path("expected.json").write_text(json.dumps(pin(), indent=1) + "\n")


if __name__ == "__main__":
    # Under the host's real name, another machine of that name would have to repeat each probe to the last bits.
    with tempfile.TemporaryDirectory() as cache, mock.patch("platform.node", return_value="pinning"):
        os.environ["TRAINLAB_CACHE"] = cache
        pin_all(Path(sys.argv[1]).absolute())
