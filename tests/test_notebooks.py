"""Real kernels, through papermill."""

import json
from pathlib import Path

import nbformat
import papermill
import pytest
from test_portrait import TINY

import trainlab as tl

EXPERIMENTS = sorted((Path(__file__).parents[1] / "nbs" / "experiments").glob("*.ipynb"))
PORTRAIT = json.loads(json.dumps(TINY))  # papermill takes lists, not tuples
SMALL = {
    "lab": dict(steps=60),
    "first_recipe": dict(steps=20),
    "gan": dict(steps=20),
    "finetune": dict(steps=6, model_name="tiny"),
    "own_loop": dict(epochs=1),
    "sweep": dict(steps=5, rates=[0.001, 0.01]),
    "segmentation": dict(data="synthetic", steps=10, images_to_score=2),
    "text": dict(data="python-reference", steps=10, samples=4, rows_to_score=8),
    "speech": dict(data="synthetic", steps=4, clips_to_score=2),
    "image": dict(steps=4, changes=dict(embedder="random", synthetic_pairs=16, sample_steps=2)),
    "portrait": dict(
        data="synthetic", steps=1, changes=PORTRAIT, pairs_to_score=6, people_to_adapt=1, adaptation_steps=[0, 1]
    ),
}

TUTORIALS = ("first_recipe", "gan", "finetune", "sweep")

RECIPE = """
class Toy(tl.Recipe):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def loss(self, batch):
        return error(self.net(batch), batch).mean()

    def previews(self, batch):
        weight = self.net.weight
        return {
            "picture": tl.Image(weight),
            "mel": tl.Mel(weight),
            "sound": tl.Audio(weight.flatten().repeat(50), 8000),
            "words": tl.Text("<script>alert(1)</script> costs $1 or $2"),
            "clip": tl.Video(torch.stack([weight, -weight])),
        }
"""
SETUP = """
import torch, trainlab as tl
data = torch.eye(8)

def error(a, b):
    return (a - b).square()
"""


def notebook_of(path, cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(notebook, path)
    return path


def execute(source, folder, **parameters):
    done = papermill.execute_notebook(source, folder / "done.ipynb", parameters, cwd=folder, progress_bar=False)
    return [cell for cell in done.cells if cell.cell_type == "code"]


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def write_tiny_gpt2(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = dict(vocab_size=len(vocabulary), n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(GPT2Config(**sizes)).save_pretrained(folder)


@pytest.mark.parametrize("notebook", EXPERIMENTS, ids=lambda path: path.stem)
def test_experiment(notebook, tmp_path):
    assert any("parameters" in cell.metadata.get("tags", ()) for cell in nbformat.read(notebook, 4).cells)
    if notebook.stem == "finetune":
        write_tiny_gpt2(tmp_path / "tiny")
    cells = execute(notebook, tmp_path, out="run", **SMALL[notebook.stem])
    runs = [tl.Run(record.parent) for record in tmp_path.rglob("run.json")]
    assert {run.status for run in runs} - {"stopped"} == {"finished"}
    launch = next(cell for cell in cells if "processes=processes" in cell.source or "tl.compare" in cell.source)
    assert shown(launch, "text/html") or "wait=False" in launch.source
    if notebook.stem not in TUTORIALS:
        assert 2 in [run.settings["processes"] for run in runs]
        assert len(shown(launch, "image/png")) >= 2 or "wait=False" in launch.source


@pytest.mark.cold
def test_launching_from_a_used_kernel(tmp_path):
    launch = "tl.fit(Toy(), data, data, out='{}', steps=20, batch_size=4, processes=2)"
    attempt = "try:\n    {}\nexcept (ValueError, tl.RunFailed) as problem:\n    print(type(problem), problem)"
    broken = RECIPE.replace(".mean()", ".mean() + no_such_name")
    cells = [
        SETUP + RECIPE,
        "from accelerate import Accelerator\nAccelerator(mixed_precision='bf16')\nToy().loss(data).backward()",
        launch.format("a"),
        launch.format("b"),
        RECIPE + launch.format("a"),
        broken + attempt.format(launch.format("a")),
        attempt.format(launch.format("c")),
    ]
    _, _, first, second, unedited, edited, failed = execute(notebook_of(tmp_path / "cells.ipynb", cells), tmp_path)

    for cell in (first, second, unedited):
        page = "".join(shown(cell, "text/html"))
        assert not shown(cell, "application/vnd.jupyter.widget-view+json")
        assert len(shown(cell, "image/png")) == 3 and "finished at step 20" in page
        assert "<audio" in page and "image/gif" in page and "&lt;script&gt;" in page and "<script>" not in page
    assert "already has 20 steps" in unedited.outputs[0].text
    assert "overwrite=True" in edited.outputs[0].text and "+ no_such_name" in edited.outputs[0].text
    report = "".join(output.get("text", "") for output in failed.outputs)
    assert "RunFailed" in report and ".mean() + no_such_name" in report and "NameError" in report
