"""The live view in a real JupyterLab, driven by a headless Chromium."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from test_notebooks import RECIPE, SETUP, notebook_of
from toys import eventually, processes_of

import trainlab as tl

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")
expect.set_options(timeout=90_000)
UNHURRIED = """
import time
Toy.after_step = lambda self, notes: time.sleep(0.04)  # leaves the cores to the browser
print("defined")
"""


@contextmanager
def jupyter_lab(notebook, size=(1200, 1000)):
    """A page with `notebook` open and its kernel idle."""
    home, token = notebook.parent / ".jupyter", secrets.token_hex(8)
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"]
    options += ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    options += ["--LabApp.extension_manager=readonly"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=notebook.parent,
        env=os.environ | dict.fromkeys(places, str(home)),
    )
    try:
        listening = eventually(
            lambda: [c for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"]
        )
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
            page.set_viewport_size({"width": size[0], "height": size[1]})
            page.goto(f"http://127.0.0.1:{listening[0].laddr.port}/lab/tree/{notebook.name}?token={token}")
            expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle")
            yield page
    finally:
        server.terminate()
        server.wait()


def run_cell(page, number):
    page.locator(".jp-CodeCell .jp-InputArea-editor").nth(number).click()
    page.keyboard.press("Control+Enter")
    return page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea")


def set_rate(output, text):
    output.get_by_placeholder("lr").fill(text)
    output.get_by_role("button", name="Set lr").click()


def test_watching_steering_and_attaching_in_jupyterlab(tmp_path):
    launch = "tl.fit(Toy(), data, data, out='run', steps=10**7, batch_size=4, lr=1e-4, sample_every=40, {})"
    cells = [SETUP + RECIPE + UNHURRIED, *map(launch.format, ["processes=2", "processes=1", "wait=False"])]
    cells.append("import trainlab as tl\ntl.Run('run')")
    with jupyter_lab(notebook_of(tmp_path / "live.ipynb", cells)) as page:
        expect(run_cell(page, 0)).to_contain_text("defined")

        output = run_cell(page, 1)
        for picture in (output.locator("img.widget-image"), output.locator("img[alt=picture]")):
            expect(picture).to_be_visible()
            expect(picture).not_to_have_attribute("src", picture.get_attribute("src"))
        expect(output).to_contain_text("left")
        expect(output).to_contain_text("<script>alert(1)</script> costs $1 or $2")
        expect(output.locator("audio")).to_have_count(1)
        expect(output).to_contain_text("waiting for data")
        set_rate(output, "3e-5")
        expect(output).to_contain_text("train/lr 3e-05")
        output.get_by_role("button", name="Stop").click()
        expect(output).to_contain_text("stopped at step")
        expect(output.locator("img")).to_have_count(4)
        expect(output.locator(".jupyter-widgets")).to_have_count(0)
        run = tl.Run(tmp_path / "run")
        assert run.checkpoints[-1] == run.step and not processes_of(run.path)
        (change,), rates = run.changes, run.history["train/lr"].dropna()
        assert (
            set(rates.loc[: change["step"]]) == {1e-4}
            and rates.loc[change["step"] + 1 :].between(2.99e-5, 3.01e-5).all()
        )

        output = run_cell(page, 2)
        expect(output).to_contain_text("training, step")
        page.get_by_role("button", name="Interrupt the kernel").click()
        expect(output).to_contain_text("stopped at step")
        assert "KeyboardInterrupt" not in output.inner_text()

        try:
            output = run_cell(page, 3)
            expect(output).to_contain_text("training, step")
            expect(page.locator(".jp-InputPrompt").nth(3)).to_have_text("[4]:")
            page.get_by_role("button", name="Restart the kernel", exact=True).click()
            page.get_by_role("dialog").get_by_role("button", name="Confirm Kernel Restart").click()
            expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Restarting")
            expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle")

            output = run_cell(page, 4)
            expect(page.locator(".jp-InputPrompt").nth(4)).to_have_text("[1]:")
            expect(output).to_contain_text("training, step")
            expect(output).to_contain_text("train/lr 3e-05")
            output.get_by_role("button", name="Stop").click()
            expect(output).to_contain_text("stopped at step")
        finally:
            run.stop()
