"""Figures, histograms and tables, from a recipe and a callback to every view of the run."""

import io
import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from test_notebooks import SETUP, execute, notebook_of, shown
from toys import Denoiser, Points

import trainlab as tl
from trainlab.engine.contract.previews import save_previews
from trainlab.lab.report import report_html
from trainlab.lab.view import script


class Analysed(Denoiser):
    def previews(self, batch):
        return {
            "signed": tl.Image(torch.tensor([[-1.05, -0.5, 0, 1.05]])),
            "drawn": PIL.Image.new("RGB", (4, 4), "red"),
            "weights": tl.Histogram(self.parameters()),
            "nothing": tl.Histogram([]),
            "scores": pd.DataFrame({"text": ["<script>$1$", None] * 60, "score": np.arange(120) / 2}),
        }


class Plots(tl.Callback):
    def after_step(self, training):
        figure, axes = plt.subplots()
        for name, line in {"rising": [0, 1], "falling": [1, 0]}.items():
            axes.clear()
            axes.plot(line)
            training.log({name: figure})


def test_they_reach_the_report_and_the_comparison(tmp_path):
    run = tl.fit(Analysed(), Points(), Points(9), out=tmp_path, steps=2, callbacks=[Plots()])
    files = {preview.name: preview.path.read_bytes() for preview in run.previews()}
    assert not plt.get_fignums() and files["rising"] != files["falling"]
    assert np.asarray(PIL.Image.open(io.BytesIO(files["signed"])))[0, :, 0].tolist() == [0, 64, 128, 255]
    assert json.loads(files["scores"])["rows"][0] == ["<script>$1$", 0]
    for page in (report_html(run).replace(script(), ""), tl.compare([run])._repr_html_()):
        assert all(f'alt="{name}"' in page for name in files.keys() - {"scores"})
        assert "&lt;script&gt;$1$</code>" in page and "<script>" not in page and "first 100 of 120 rows" in page


def test_a_grey_batch_needs_no_channel_dimension():
    batch = torch.linspace(0, 1, 6 * 8 * 8).view(6, 8, 8)
    assert np.array_equal(tl.Image(batch).picture(), tl.Image(batch[:, None]).picture())


def test_a_preview_that_cannot_be_drawn_is_named(tmp_path):
    previews = {"samples": tl.Image(torch.zeros(3, 8, 8)), "latents": tl.Image(torch.zeros(2, 7, 8, 8))}
    with pytest.raises(ValueError, match="'latents' cannot be saved.*1, 3 or 4 channels"):
        save_previews(previews, tmp_path / "step-1")


PLOTTING = """
import matplotlib.pyplot as plt

class Plotting(tl.Recipe):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 8)

    def loss(self, batch):
        return error(self.net(batch), batch).mean()

    def previews(self, batch):
        figures = [plt.matshow(self.net.weight.detach()).figure for _ in range(2)]
        return {"bare": figures[0], "wrapped": tl.Image(figures[1]), "table": tl.Table({"word": ["<b>bold"]})}

run = tl.fit(Plotting(), data, data, out="run", steps=3, batch_size=4, sample_every=1)
"""


def test_a_cell_shows_each_pyplot_figure_once(tmp_path):
    (cell,) = execute(notebook_of(tmp_path / "cells.ipynb", [SETUP + PLOTTING]), tmp_path)
    assert len(shown(cell, "image/png")) == 3  # the curves and the last step's two
    assert "&lt;b&gt;bold</code></td>" in "".join(shown(cell, "text/html"))
