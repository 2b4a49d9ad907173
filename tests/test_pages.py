"""The pages that the Jupyter server serves: who may see them, and what they may read."""

import json
import shutil
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from browsing import jupyter_server
from toys import Denoiser, Points

import trainlab as tl
from trainlab.engine.store.requests import waiting

PARTS = "?question=" + quote(json.dumps({"what": "parts"}))
SAVE = json.dumps({"what": "press", "button": "save"})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It holds the server's root, and beside that a run and a file that no page may show."""
    home = tmp_path_factory.mktemp("home")
    run = tl.fit(Denoiser(), Points(), Points(9), out=home / "outside", steps=2)
    (home / "secret").write_text("a secret\n")
    shutil.copytree(run.path, home / "root" / "runs" / "<b>é ?#%")
    return home


@pytest.fixture(scope="module")
def get(home):
    with jupyter_server(home / "root", "--ServerApp.base_url=/user/a/") as (address, token):

        def get(path, data=None, logged_in=True):
            headers = {"Authorization": f"token {token}"} if logged_in else {}
            request = Request(f"{address}/user/a/trainlab{path}", data and data.encode(), headers)
            try:
                with build_opener(ProxyHandler({})).open(request) as response:
                    return "login" if "/login" in response.url else response.status, response.read().decode()
            except HTTPError as error:
                return error.code, error.read().decode()

        yield get


def copy_of_run(home, name):
    return shutil.copytree(home / "outside", home / "root" / name)


def test_a_folder_lists_its_runs_and_each_has_a_page(get):
    address = "/runs/runs/" + quote("<b>é ?#%")
    status, page = get("")
    assert status == 200 and f'href="/user/a/trainlab{address}"' in page and "finished at step 2" in page
    assert "<b>" not in page + get(address)[1] and get("/page.js")[0] == 200
    parts = json.loads(get(address + PARTS)[1])
    assert parts["status"]["step"] == 2 and "&lt;b&gt;é" in parts["status"]["html"] and parts["charts"]["panels"]


def test_everything_is_behind_the_login_and_only_a_post_presses_a_button(get, home):
    directory = tl.Run(copy_of_run(home, "live")).directory
    lock = directory.lock()
    for path in ("", "/runs/", "/runs/live", f"/runs/live{PARTS}", "/page.js"):
        assert get(path, logged_in=False)[0] in ("login", 403)
    assert get("/runs/live", SAVE, logged_in=False)[0] == 403 and get(f"/runs/live?question={quote(SAVE)}")[0] == 400
    assert not waiting(directory)
    assert get("/runs/live", SAVE)[0] == 200 and list(waiting(directory).values()) == [{"save": True}]
    lock.release()


def test_no_address_leads_out_of_the_root_or_to_other_files(get, home):
    (home / "root" / "link").symlink_to(home / "outside")
    (home / "root" / "notes.txt").write_text("a secret")
    copy_of_run(home, ".hidden")
    for path in ("../outside", "..%2Foutside", str(home / "outside"), "link", ".hidden", "notes.txt", "%00"):
        assert {get(f"/runs/{path}")[0], get(f"/runs/{path}{PARTS}")[0]} <= {400, 404}, path
    assert get(f"/runs/runs{PARTS}")[0] == 404 and not any(name in get("/runs/")[1] for name in ("/link", ".hidden"))


@pytest.mark.parametrize("file", ["logs/warnings.log", "metrics.jsonl", "stop", "media/step-2/index.json", "run.json"])
def test_a_file_that_links_out_of_its_run_is_not_read(get, home, file):
    run = copy_of_run(home, name := file.replace("/", "-"))
    assert get(f"/runs/{name}{PARTS}")[0] == 200
    (run / file).unlink(missing_ok=True)
    (run / file).symlink_to(home / "secret")
    status, text = get(f"/runs/{name}{PARTS}")
    assert status == 403 and "leaves the run" in text and "a secret" not in text + get("/runs/")[1]


def test_a_run_whose_checkpoints_and_previews_are_elsewhere_is_shown_without_them(get, home):
    run = copy_of_run(home, "spread")
    for name in ("checkpoints", "media"):
        shutil.rmtree(run / name)
        (run / name).symlink_to(home / "outside" / name)
    parts = json.loads(get(f"/runs/spread{PARTS}")[1])
    assert [mark["kind"] for mark in parts["charts"]["marks"]] == ["best"] and not parts["previews"]["steps"]
