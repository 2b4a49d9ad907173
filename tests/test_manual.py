"""Every snippet of the README and the manual is run. Commands get tiny data, and flags that make them brief."""

import os
import re
import shlex
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import soundfile
from test_portrait import TINY, write_folders
from test_segmentation_research import write_cimd_results
from toys import under_way

import trainlab as tl
from trainlab.engine.launch.supervisor import reserve_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = {}
for page in PAGES:
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE):
        SNIPPETS.setdefault(language, {}).setdefault(page.stem, []).append(text)


def test_no_snippet_is_of_a_kind_that_nothing_runs():
    assert SNIPPETS.keys() == {"python", "sh", "bash", "toml"}
    assert list(SNIPPETS["bash"]) == ["scale"] and list(SNIPPETS["toml"]) == ["cli"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        assert (file := page.parent / target if target else page).exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], anchor


@pytest.mark.parametrize("page", SNIPPETS["python"])
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec("\n".join(SNIPPETS["python"][page]), vars(main))
    runs = [tl.Run(path) for path in (tmp_path / "runs").iterdir()]
    assert runs and all(run.status == "finished" for run in runs)


def write_pictures(*folders):
    for folder in map(Path, folders):
        folder.mkdir(parents=True)
        for n in range(2 if len(folders) == 1 else 24):
            pixels = np.tri(32, k=-n, dtype=np.uint8) * 255
            PIL.Image.fromarray(pixels).save(folder / f"{n}.png")


def write_data(page):
    if page == "segmentation":
        write_pictures("PATH/images", "PATH/mask-A", "PATH/mask-B"), write_pictures("NEW_IMAGES")
        write_cimd_results(Path("results"))
    elif page == "text":
        Path("plays.txt").write_text("To be, or not to be: that is the question.\n" * 60)
    elif page == "speech":
        names = ["what", "who", *range(22)]
        for n, name in enumerate(names):
            soundfile.write(f"{name}.wav", np.sin(np.arange(4000) ** 1.1 * (0.05 + n / 200)) / 2, 8000)
        Path("clips.tsv").write_text("path\tspeaker\n" + "".join(f"{x}.wav\t{n % 2}\n" for n, x in enumerate(names)))
    elif page == "image":
        write_pictures("pairs/input", "pairs/output"), write_pictures("new_inputs")
    elif page == "portrait":
        faces = write_folders(Path("faces"))
        (faces / "p0").rename(faces / "PERSON"), (faces / "p1").rename(faces / "DRIVER")
        Path("portrait.png").write_bytes((faces / "p2/imgs/00000000.png").read_bytes())
        Path("portrait_ldmk.npy").write_bytes((faces / "p2/ldmks/00000000_ldmk.npy").read_bytes())


def flags(values):
    return [
        f"--{k.replace('_', '-')}={','.join(map(str, v)) if isinstance(v, tuple) else v}" for k, v in values.items()
    ]


BRIEF = {
    ("train", "segmentation"): ["--respacing=2"],
    ("import", "segmentation"): ["--norm-groups=2"],
    ("eval", "segmentation"): ["--samples=2"],
    ("train", "text"): ["--sample-steps=2", "--blocks=1"],
    ("eval", "text"): ["--samples=4", "--draws=1"],
    ("train", "speech"): ["--clusters=4", "--sample-steps=1"],
    ("prepare", "image"): ["--embedder=random"],
    ("train", "image"): ["--embedder=random", "--sample-steps=1"],
    ("train", "portrait"): flags(TINY),
    ("eval", "portrait"): ["--adapt-steps=1"],
}


@pytest.mark.parametrize("page", SNIPPETS["sh"])
def test_commands(page, tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    write_data(page)
    for line in "".join(SNIPPETS["sh"][page]).splitlines():
        program, verb, *rest = shlex.split(line, comments=True)
        if program == "make":
            make(verb, tmp_path)
            continue
        assert program == "trainlab"
        brief = BRIEF.get((verb, page), []) + ["--steps=2", "--batch-size=2"] * (verb == "train")
        result = call(verb, *rest, *brief, "--json")
        assert result and result.get("status", "finished") == "finished"
        assert verb != "doctor" or (
            result["two_processes"].startswith("works") and "soundfile" in result["extras"]["speech"]
        )
        assert "--out" not in rest or any(Path(rest[rest.index("--out") + 1]).iterdir())


def make(target, folder):
    """`make test` is what runs this, so only `make demo` is more than planned."""
    fresh = subprocess.run(["make", "-q", ".venv/.ready"], cwd=ROOT, capture_output=True).returncode == 0
    how = [f"DEMO={folder / 'demo'}", "DEMO_FLAGS=--steps 2 --respacing 2"] if target == "demo" and fresh else ["-n"]
    done = subprocess.run(["make", target, *how], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and (how == ["-n"] or (folder / "demo/samples/overview.png").exists()), done.stderr


def test_the_config_file(tmp_path, call):
    (tmp_path / "a.toml").write_text(SNIPPETS["toml"]["cli"][0])
    words = ["--config", tmp_path / "a.toml", "--steps=1", "--respacing=2", "--out", tmp_path / "run"]
    call("train", "segmentation", *words)
    assert (
        tl.Run(tmp_path / "run").settings["ema"] == [0.99, 0.999] and tl.Run(tmp_path / "run").load().config.width == 32
    )


def test_the_slurm_job_stops_and_requeues(tmp_path):
    stand_ins = {
        "srun": 'shift; exec "$@"',
        "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > asked; fi',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(
        "import sys, toys, trainlab as tl\ntl.fit(toys.Slow(), toys.Points(), out=sys.argv[1], steps=10**6)"
    )
    slurm = dict(
        SLURM_NNODES="1", SLURM_NODEID="0", SLURM_GPUS_ON_NODE="1", SLURM_JOB_ID="7", PYTHONPATH=str(ROOT / "tests")
    )
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    with reserve_port() as holder:
        environment = os.environ | slurm | dict(PATH=path, PORT=str(holder.getsockname()[1]))
        with subprocess.Popen(["bash", "-c", SNIPPETS["bash"]["scale"][0]], cwd=tmp_path, env=environment) as job:
            run = under_way(tmp_path / "runs/large")
            job.send_signal(signal.SIGUSR1)
    assert (job.returncode, run.status, (tmp_path / "asked").read_text()) == (0, "stopped", "requeue 7\n")
