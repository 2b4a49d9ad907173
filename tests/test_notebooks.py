"""Real kernels, through papermill."""

import json
import threading
from contextlib import suppress
from pathlib import Path

import nbformat
import papermill
import pytest
from test_portrait import TINY

import trainlab as tl
from trainlab.cli.starters import clean_copy
from trainlab.lab.controls import Controls

EXPERIMENTS = sorted((Path(__file__).parents[1] / "nbs" / "experiments").glob("*.ipynb"))
PORTRAIT = json.loads(json.dumps(TINY))  # papermill takes lists, not tuples
SMALL = {
    "lab": dict(steps=60),
    "first_recipe": dict(steps=20),
    "gan": dict(steps=20),
    "finetune": dict(steps=6, model_name="tiny"),
    "own_loop": dict(epochs=1),
    "ddpm": dict(steps=2, size=4, width=8),
    "lora": dict(steps=6, model_name="tiny"),
    "sweep": dict(steps=5, rates=[0.001, 0.01]),
    "change_a_method": dict(
        steps=2, seeds=[0, 1], image_size=8, samples=2, images_to_score=2, changes=dict(multipliers=[1], respacing="2")
    ),
    "segmentation": dict(data="synthetic", steps=10, images_to_score=2),
    "text": dict(data="python-reference", larger_preset="demo", steps=10, samples=4, rows_to_score=8),
    "speech": dict(data="synthetic", steps=4, clips_to_score=2),
    "image": dict(steps=4, changes=dict(embedder="random", synthetic_pairs=16, sample_steps=2)),
    "portrait": dict(
        data="synthetic", steps=1, changes=PORTRAIT, pairs_to_score=6, people_to_adapt=1, adaptation_steps=[0, 1]
    ),
}

# What must hold at the end of an experiment, however briefly it has trained. `make quality` checks what takes longer.
CHECKS = {
    "first_recipe": "assert tl.check(Flow(width), points)",
    "gan": "assert run.history['train/critic/accuracy'].notna().all()",
    "finetune": """
assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
losses = run.history["valid/loss"].dropna()
assert losses.iloc[-1] < losses.iloc[0]
""",
    "own_loop": "assert scores['restored'] > scores['noisy']",
    "ddpm": "assert torch.equal(pipeline.unet.conv_out.weight, run.weights(ema=0.99)['unet.conv_out.weight'])",
    "lora": "assert abs(after - run.history['valid/loss'].min()) < 1e-3 and after < before",
    "sweep": "assert set(rates) == set(table['lr'])",
    "lab": """
assert culprit == 1234 and abs(run.latest["train/lr"] - 3e-4) < 1e-9
assert "lr" in Path(report(run)["report"]).read_text()
""",
    "change_a_method": """
assert own.generate(batch, n=2).shape == (4, 2, image_size, image_size)
assert torch.isclose(loss.value, loss.logs["mse"] + 0.001 * loss.logs["kl"] + 0.05 * loss.logs["dice"])
""",
    "segmentation": """
assert (y_t[0] - y).abs().mean() < 0.05 and abs(y_t[-1].std() - 1) < 0.1
error = sanity.history["train/mse"]
assert error.tail(10).mean() < 0.5 * error.head(3).mean()
torch.testing.assert_close(model.state_dict(), recipe.state_dict(), rtol=0, atol=0)
""",
    "text": """
assert (state.lengths + state.gaps.sum(dim=1) == n).all() and state.lengths[0] == 0
bits = sanity.history["train/bits_per_token"]
assert bits.tail(10).mean() < 0.7 * bits.head(3).mean()
assert all(text.startswith("The ") and text.endswith(" of it.") for text in filled)
""",
    "speech": """
assert torch.allclose(x_t[-1], x1[0], atol=1e-3) and abs(x_t[0].std() - 1) < 0.1
losses = sanity.history["train/loss"]
assert losses.tail(8).mean() < 0.7 * losses.head(2).mean()
""",
    "image": """
assert torch.allclose(z_t[-1], batch["latent"][0, 0], atol=1e-3)
contrast = sanity.history["train/contrast"]
assert contrast.tail(5).mean() < 0.7 * contrast.iloc[0]
assert gates.any() and not model.gate_maps(words).any()
""",
    "portrait": "assert torch.allclose(warp(source, flow), source, atol=1e-4)",
}

TUTORIALS = ("ddpm", "lora", "first_recipe", "gan", "finetune", "sweep", "change_a_method")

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
    starter = nbformat.reads(clean_copy(notebook), 4)
    assert any("parameters" in cell.metadata.get("tags", ()) for cell in starter.cells)
    starter.cells.append(nbformat.v4.new_code_cell(CHECKS[notebook.stem]))
    nbformat.write(starter, tmp_path / "starter.ipynb")
    if notebook.stem in ("finetune", "lora"):
        write_tiny_gpt2(tmp_path / "tiny")
    cells = execute(tmp_path / "starter.ipynb", tmp_path, out="run", **SMALL[notebook.stem])
    runs = [tl.Run(record.parent) for record in tmp_path.rglob("run.json")]
    assert {run.status for run in runs} - {"stopped"} == {"finished"}
    assert not any("overwrite=True" in cell.source for cell in cells)
    launch = next(cell for cell in cells if "processes=processes" in cell.source or "tl.compare" in cell.source)
    assert shown(launch, "text/html") or "wait=False" in launch.source
    if notebook.stem not in TUTORIALS:
        assert 2 in [run.settings["processes"] for run in runs]
        assert len(shown(launch, "image/png")) >= 2 or "wait=False" in launch.source


def press_every_button(folder, done):
    """Of each run, as soon as it is live."""
    pressed = set()
    while not done.wait(0.02):
        for record in set(folder.rglob("progress.json")) - pressed:
            with suppress(FileNotFoundError):
                controls = Controls(tl.Run(record.parent))
                for button in controls.state()["buttons"]:
                    controls.press(button, "0.002")
                    pressed.add(record)


@pytest.mark.parametrize("name", ["lab", "first_recipe", "gan", "own_loop", "finetune"])
def test_a_starter_survives_its_own_buttons(name, tmp_path):
    """At full length, where the starter expects a trained model."""
    options = {"model_name": "tiny", "steps": 600} if name == "finetune" else {}
    if options:
        write_tiny_gpt2(tmp_path / "tiny")
    threading.Thread(target=press_every_button, args=(tmp_path, done := threading.Event())).start()
    try:
        execute(EXPERIMENTS[0].with_stem(name), tmp_path, out="run", processes=1, **options)
    finally:
        done.set()
    assert {tl.Run(record.parent).status for record in tmp_path.rglob("run.json")} == {"stopped"}


def test_calls_that_train_nothing_show_their_run(tmp_path):
    loop = """
import time
def loop(rate):
    while not tl.stopping():
        tl.log({"loss": rate})
        time.sleep(0.02)
    return rate
"""
    fit = "run = tl.fit(toy := Toy(), data, data, batch_size=4, {})"
    refused = "try:\n    {}\nexcept ValueError as problem:\n    print(problem)"
    later = "import threading\nthreading.Timer(3, run.stop).start()\n"
    cells = [
        SETUP + RECIPE + loop + fit.format("out='a', steps=4"),
        fit.format("out='a', steps=4"),
        fit.format("out='b', steps=10**7, save_every='1s', wait=False") + "\nrun.save();",
        refused.format("tl.fit(Toy(), 2 * data, data, batch_size=4, out='b', steps=10**6, processes=2)"),
        later + fit.format("out='b', steps=10**7, save_every='1s', overwrite=True"),
        "assert torch.equal(toy.net.weight, run.weights()['net.weight'])",
        "run = tl.launch(loop, 0.5, out='c', wait=False)",
        refused.format("tl.launch(loop, 0.25, out='c')"),
        later + "assert tl.launch(loop, 0.5, out='c').result == 0.5",
    ]
    _, again, _, changed, attached, _, _, other, _ = execute(notebook_of(tmp_path / "cells.ipynb", cells), tmp_path)
    assert len(shown(again, "image/png")) == 3 and "finished at step 4" in shown(again, "text/html")[0]
    assert all(f"\n  {name} " in changed.outputs[0].text for name in ("steps", "processes", "data of train"))
    assert "0.5 | 0.25" in other.outputs[0].text
    assert "attaches" in attached.outputs[0].text and "stopped at step" in shown(attached, "text/html")[0]
    assert (tmp_path / "done.ipynb").stat().st_size < 1e6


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
