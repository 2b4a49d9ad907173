"""A real Jupyter server on this machine, and a headless Chromium to drive it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from toys import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")
expect.set_options(timeout=90_000)


@contextmanager
def jupyter_server(root, *options, theme="light", environment=()):
    """The server's address, and its token."""
    home, token = root / ".jupyter", secrets.token_hex(8)
    settings = {
        "themes": {"theme": f"JupyterLab {theme.title()}"},
        "notification": {"fetchNews": "false", "checkForUpdates": False},
    }
    (folder := home / "@jupyterlab" / "apputils-extension").mkdir(parents=True, exist_ok=True)
    for name, values in settings.items():
        (folder / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    options += ("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}")
    options += ("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate")
    options += ("--LabApp.extension_manager=readonly",)
    environment = os.environ | dict.fromkeys(places, str(home)) | dict(environment)
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=root, env=environment)
    try:
        process = psutil.Process(server.pid)
        listening = eventually(lambda: [one for one in process.net_connections() if one.status == "LISTEN"])
        yield f"http://127.0.0.1:{listening[0].laddr.port}", token
    finally:
        server.terminate()
        server.wait()


@contextmanager
def browser(size=(1200, 1400), theme="light"):
    """A page. In the end, none of our scripts may have failed or asked another host for anything."""
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=CHROMIUM)
        context = chromium.new_context(viewport={"width": size[0], "height": size[1]}, color_scheme=theme)
        context.set_default_timeout(90_000)
        errors, addresses = [], []
        context.on("weberror", lambda failure: errors.append(failure.error.stack or failure.error.message))
        context.on("request", lambda request: addresses.append(request.url))
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "beforeunload" else errors.append("blob:"))
        yield page
        assert not [error for error in errors if any(ours in error for ours in ("blob:", "/trainlab/", "file:"))]
        assert all(address.startswith(("http://127.0.0.1:", "blob:", "data:", "file:")) for address in addresses)


@contextmanager
def jupyter_lab(notebook, size=(1200, 1400), theme="light", environment=()):
    """A page with `notebook` open and its kernel idle."""
    with jupyter_server(notebook.parent, theme=theme, environment=environment) as (address, token):  # noqa: SIM117
        with browser(size, theme) as page:
            page.goto(f"{address}/lab/tree/{notebook.name}?token={token}")
            expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle")
            yield page


def output_of(page, number):
    return page.locator(".jp-CodeCell").nth(number).locator(".jp-OutputArea")


def run_cell(page, number):
    page.locator(".jp-CodeCell .jp-InputArea-editor").nth(number).click()
    page.keyboard.press("Control+Enter")
    return output_of(page, number)


def press(output, name):
    output.get_by_role("button", name=name, exact=True).click()


def save(page, notebook):
    """The notebook, once it is saved."""
    with page.expect_response(lambda response: response.request.method == "PUT" and notebook.name in response.url):
        page.keyboard.press("Control+s")
    return json.loads(notebook.read_bytes())


def restart_kernel(page):
    page.get_by_role("button", name="Restart the kernel", exact=True).click()
    page.get_by_role("dialog").get_by_role("button", name="Confirm Kernel Restart").click()
    expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Restarting")
    expect(page.locator(".jp-StatusBar-Widget")).to_contain_text("Idle")
