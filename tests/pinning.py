"""Make the runs, exports and prepared data that pin a release. All the data is generated.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/pinning.py /tmp/format-1

The result is copied to tests/format-N once, and never made again. Each recipe's `expected.json` holds the commands
that were run and what the release answered, which `test_releases.py` expects of every later one.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, contextmanager, redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

import trainlab as tl
from trainlab.cli.main import main

STOP = 2
CLASSES = dict(segmentation="Segmentation", text="TextModel", speech="Speech", image="FlowInOne", portrait="Portrait")
TRAIN = {
    "segmentation": "--image-size 16 --width 4 --multipliers 1 --latent-widths 2 --respacing 2 --ema 0.5",
    "text": "--preset short-brackets --width 8 --blocks 1 --heads 2 --local-heads 1 --condition 4 --sample-steps 4",
    "speech": "--data prepared --bins 13 --width 16 --heads 2 --depths 0,1,0,1,0 --sample-steps 2",
    "image": "--embedder random --embedder-layer 0 --embedder-size 16 --image-size 16 --synthetic-pairs 16 "
    "--encoder-width 8 --encoder-heads 2 --encoder-hidden 8 --tower-width 4 --widths 8,4 --depths 1,1 --heads 2 "
    "--sample-steps 2",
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
    "text": "--data lines.txt --max-length 16",
    "speech": "--data clips.tsv --bins 13 --clusters 4",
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


def write_sources():
    Path("lines.txt").write_text("".join(f"{n} and {n + 1} make {2 * n + 1}\n" for n in range(60)))
    for n in range(12):
        soundfile.write(f"{n}.wav", np.sin(np.arange(2400) ** 1.1 * (0.05 + n / 100)) / 2, 8000)
    Path("clips.tsv").write_text("path\tspeaker\n" + "".join(f"{n}.wav\t{n % 2}\n" for n in range(12)))


def pin(recipe):
    """Fill the current folder."""
    expected = {"train": f"train {recipe} {TRAIN[recipe]} --batch-size 2 --log-every 1 --out run"}
    if recipe in PREPARE:
        write_sources()
        command(f"prepare {recipe} {PREPARE[recipe]} --out prepared")
        for source in [*Path().glob("*.wav"), Path("clips.tsv"), Path("lines.txt")]:
            source.unlink()
        expected["check"] = command(f"check {recipe} --data prepared")
        words = f"train {recipe} {TRAIN[recipe]} --data prepared --steps 1 --batch-size 2 --out from-prepared"
        expected["on_prepared"] = {"command": words, "loss": command(words)["metrics"]["train/loss"]}
        shutil.rmtree("from-prepared")
    with stopping_at(STOP, recipe) as out:
        command(expected["train"])
    tl.Run(out).export("export")
    expected["eval"] = {"command": EVALUATE[recipe], "result": command(EVALUATE[recipe])}
    with tempfile.TemporaryDirectory() as copy, chdir(shutil.copytree(".", copy, dirs_exist_ok=True)):
        with stopping_at(STOP + 2, recipe) as out:
            command(expected["train"])
        expected["losses"] = tl.Run(out).history["train/loss"].tolist()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRAINLAB_CACHE"] = cache
        for name in TRAIN:
            (folder := Path(sys.argv[1], name)).mkdir(parents=True)
            with chdir(folder):
                pin(name)
