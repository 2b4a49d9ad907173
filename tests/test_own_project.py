"""The project that `trainlab new --project` writes, used as its README says."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from toys import snapshot

import trainlab as tl


def run_in(project, line):
    program, *rest = shlex.split(line, comments=True)
    words = [sys.executable, Path(sys.executable).with_name(program), *rest]
    done = subprocess.run(words, cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def modules_of(package):
    return {file.name: file.read_text() for file in package.glob("*.py") if file.name != "_modidx.py"}


def test_the_commands_of_its_readme_work(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    project = Path(call("new", "--project", "soft_discs", "--json")["project"])
    assert project == tmp_path / "soft_discs" and (project / ".gitignore").is_file()
    assert not any(b"my_project" in content for content in snapshot(project).values())
    shipped = modules_of(project / "soft_discs")

    install, commands = re.findall(r"```sh\n(.*?)```", (project / "README.md").read_text(), flags=re.DOTALL)
    tested = re.findall(r"(?:nbdev|fastcore)[<>]\S+", (Path(__file__).parents[1] / "settings.ini").read_text())
    assert tested and set(tested) <= set(shlex.split(install))
    printed = {line.partition("  #")[0]: run_in(project, line) for line in commands.splitlines()}
    assert "Success" in printed["nbdev-test"] and "1 passed" in printed["pytest"]
    assert (project / "soft_discs/_modidx.py").is_file() and (project / "runs/experiment/report.html").is_file()
    assert modules_of(project / "soft_discs") == shipped, "run `make export`, which exports template/ too"
    assert "already has 1000 steps" in run_in(project, "trainlab train soft_discs.experiment:experiment")

    run_in(project, "trainlab train soft_discs.experiment:experiment --processes 2 --steps 4 --width 8 --out two")
    two = tl.Run(project / "two")
    assert (two.status, two.settings["processes"], len(two.weights()["net.0.bias"])) == ("finished", 2, 8)


@pytest.mark.parametrize(
    "name, message",
    [
        ("my-model", "such as my_model"),
        ("3d", "beginning with a letter"),
        ("../up", "cannot name a Python package"),
        ("class", "keyword"),
        ("tests", "another folder"),
        *((name, f"would hide the module {name}") for name in ("torch", "trainlab", "random", "google")),
    ],
)
def test_a_bad_name_is_refused(tmp_path, monkeypatch, call, name, message):
    monkeypatch.chdir(tmp_path)
    assert message in call("new", "--project", name, status=2) and not list(tmp_path.iterdir())


def test_a_fresh_repository_is_filled_and_a_used_folder_is_refused(tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m trainlab` has it, to which the folder looks like a package
    subprocess.run(["git", "init", "-q", "mine"], check=True)
    Path("mine/.gitignore").write_text("my own")
    call("new", "--project", "mine")
    assert Path("mine/.gitignore").read_text() == "my own" and Path("mine/mine/model.py").is_file()

    before = snapshot(tmp_path)
    for words in (["mine"], ["other", "--out", "mine"], ["other", "--out", "mine/README.md"]):
        assert "already exists" in call("new", "--project", *words, status=2)
    assert "either" in call("new", "gan", "--project", "other", status=2) and snapshot(tmp_path) == before
