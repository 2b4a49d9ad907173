"""The live view in a real JupyterLab: its controls, and what it survives."""

import re
import sys
from pathlib import Path

import pytest
from browsing import expect, jupyter_lab, needs_chromium, output_of, press, restart_kernel, run_cell, save
from test_notebooks import RECIPE, SETUP, notebook_of
from toys import eventually, processes_of

import trainlab as tl

pytestmark = needs_chromium
OLD_KERNEL = Path(sys.prefix, "ipykernel6")
DEFINITIONS = (
    SETUP
    + RECIPE
    + """
    def after_step(self, notes):
        time.sleep(0.04)  # leaves the cores to the browser

import time, ipykernel
settings = dict(out="run", steps=10**7, batch_size=4, lr=1e-4, log_every=1, sample_every=40)
print("defined on", ipykernel.__version__)
"""
)
LAUNCH = "run = tl.fit(Toy(), data, data, **settings | dict({}))"
WIDGET = "application/vnd.jupyter.widget-view+json"


def kinds_saved(page, notebook, cell):
    return {kind for output in save(page, notebook)["cells"][cell]["outputs"] for kind in output.get("data", ())}


def expect_final_view(output):
    expect(output).to_contain_text("stopped at step")
    expect(output.locator(".jp-RenderedImage img").first).to_be_visible()
    expect(output.locator("audio")).to_have_count(1)
    expect(output.locator(".jupyter-widgets")).to_have_count(0)


def test_watching_and_steering_a_blocking_run(tmp_path):
    notebook = notebook_of(tmp_path / "live.ipynb", [DEFINITIONS, *map(LAUNCH.format, ["processes=2", ""])])
    with jupyter_lab(notebook) as page:
        expect(run_cell(page, 0)).to_contain_text("defined")
        output = run_cell(page, 1)
        latest, picture = output.locator("[data-title=loss] .tl-legend b").first, output.locator("img[alt=picture]")
        expect(latest).not_to_have_text(latest.inner_text())
        expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))
        for text in ("left", "waiting for data", "<script>alert(1)</script> costs $1 or $2"):
            expect(output).to_contain_text(text)

        run, notice = tl.Run(tmp_path / "run"), output.get_by_role("status")
        for typed, said in [("fast", "is not a number"), ("1e-4", "already"), ("3e-5", "The rate is 3e-05 after step")]:
            output.get_by_placeholder("lr").fill(typed)
            page.keyboard.press("Enter")
            expect(notice).to_contain_text(said)
        press(output, "Save")
        expect(notice).to_contain_text("Saved step")
        assert int(re.sub(r"\D", "", notice.inner_text())) in run.checkpoints

        sound = output.locator("audio").element_handle()
        sound.evaluate("sound => { sound.loop = true; return sound.play() }")
        playing_since = run.preview_steps[-1]
        eventually(lambda: run.preview_steps[-2] > playing_since)
        assert sound.evaluate("sound => sound.isConnected && !sound.paused")
        sound.evaluate("sound => { sound.loop = false }")
        eventually(lambda: not sound.evaluate("sound => sound.isConnected"))
        output.get_by_label("step of the previews").fill("0")
        expect(output).to_contain_text("Previews of step 40")

        press(output, "Stop")
        expect_final_view(output)
        expect(output.locator("img")).to_have_count(4)
        assert run.checkpoints[-1] == run.step and not processes_of(run.path)
        (change,), rates = run.changes, run.history["train/lr"].dropna()
        assert set(rates.loc[: change["step"]]) == {1e-4}
        assert rates.loc[change["step"] + 1 :].between(2.99e-5, 3.01e-5).all()

        output = run_cell(page, 2)
        expect(output).to_contain_text("training, step")
        page.get_by_role("button", name="Interrupt the kernel").click()
        expect_final_view(output)
        assert "KeyboardInterrupt" not in output.inner_text()
        assert WIDGET not in kinds_saved(page, notebook, 2) and notebook.stat().st_size < 500_000


@pytest.mark.parametrize(("theme", "kernel"), [("light", 7), pytest.param("dark", 6, marks=pytest.mark.cold)])
def test_the_view_survives_reloads_and_restarts(tmp_path, theme, kernel):
    if kernel == 6 and not OLD_KERNEL.is_dir():
        pytest.skip("`make test` installs ipykernel 6 beside the environment")
    launches = map(LAUNCH.format, ["", "wait=False", "wait=False, lr=1"])
    notebook = notebook_of(tmp_path / "live.ipynb", [DEFINITIONS, *launches])
    with jupyter_lab(notebook, theme=theme, environment={"PYTHONPATH": str(OLD_KERNEL)} if kernel == 6 else {}) as page:
        expect(run_cell(page, 0)).to_contain_text(f"defined on {kernel}.")
        try:
            reload_while_blocked(page, notebook, kernel)
            attach_and_restart(page)
            reload_in_the_background(page, notebook)
        finally:
            tl.Run(tmp_path / "run").stop()


def reload_while_blocked(page, notebook, kernel):
    output = run_cell(page, 1)
    expect(output.locator("[data-title=loss] .scatterlayer .trace").first).to_be_attached()
    expect(output.locator("audio")).to_be_visible()
    if kernel == 6:
        expect(output).to_contain_text("Interrupt it to stop")
        expect(output.get_by_role("button", name="Stop")).to_have_count(0)
    save(page, notebook)
    page.reload()
    with page.context.expect_page() as opening:
        output.get_by_role("link", name="own page").click()
    own_page = opening.value.locator("body")
    expect(own_page).to_contain_text("training, step")
    press(own_page, "Stop")
    expect(own_page).to_contain_text("stopped at step")
    opening.value.close()
    expect_final_view(output)


def attach_and_restart(page):
    output = run_cell(page, 2)
    expect(output).to_contain_text("training, step")
    expect(run_cell(page, 3)).to_contain_text("by a call that differs from this one")
    expect(run_cell(page, 2)).to_contain_text("attaches to it")
    expect(output).to_contain_text(" left")
    restart_kernel(page)
    expect(output).to_contain_text("no longer live")
    expect(output.get_by_role("button", name="Stop")).to_have_count(0)
    assert " left" not in output.inner_text()

    run_cell(page, 0)
    run_cell(page, 2)
    expect(page.locator(".jp-InputPrompt").nth(2)).to_have_text("[2]:")
    expect(output).to_contain_text("attaches to it")
    expect(output).to_contain_text("training, step")


def reload_in_the_background(page, notebook):
    assert WIDGET in kinds_saved(page, notebook, 2)
    page.reload()
    press(output := output_of(page, 2), "Stop")
    expect_final_view(output)
    assert kinds_saved(page, notebook, 2) == {"text/html", "image/png", "text/plain"}
    restart_kernel(page)
    page.reload()
    expect_final_view(output)
