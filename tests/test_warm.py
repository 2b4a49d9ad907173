"""A program that `warm.py` starts must not be able to tell, or the tests that rely on it would prove less."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import warm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every interpreter starts cold")
REPORT = """
import atexit, json, os, psutil, signal, sys
seen = dict(
    argv=sys.argv, path=sys.path, folder=os.getcwd(), parent=os.getppid(), file=globals().get("__file__"),
    name=__name__, leads=[os.getsid(0) == os.getpid(), os.getpgrp() == os.getpgid(os.getppid())],
    words=[word for word in psutil.Process().cmdline() if word], variable=os.environ["VARIABLE"],
    read=[sys.stdin.read(), os.pread(int(sys.argv[1]), 9, 0).decode()], ours="trainlab" in sys.modules,
    handlers=[str(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
)
atexit.register(print, json.dumps(seen))
print("torch" in sys.modules, file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("command", [["-c", REPORT], ["-P", "-c", REPORT], ["report.py"], ["-u", "-m", "report"]])
def test_a_warm_program_sees_what_a_cold_one_sees(tmp_path, monkeypatch, command):
    (tmp_path / "report.py").write_text(REPORT)
    environment = os.environ | {"VARIABLE": "a=b", "PYTHONPATH": str(tmp_path / "more")}
    options = dict(cwd=tmp_path, env=environment, input="typed", text=True, start_new_session="-P" in command)
    seen = {}
    with (tmp_path / "report.py").open() as file:
        for enabled in (True, False):
            monkeypatch.setattr(warm, "enabled", enabled)
            words = [sys.executable, *command, str(file.fileno())]
            done = subprocess.run(words, pass_fds=[file.fileno()], capture_output=True, **options)
            assert (done.returncode, done.stderr) == (3, f"{enabled}\n")
            seen[enabled] = json.loads(done.stdout)
    assert seen[True] == seen[False]


def test_warm_programs_nest_draw_their_own_numbers_and_die_of_signals():
    draw = "import sys; torch = sys.modules['torch']; import numpy, random, os; "
    draw += "print(torch.rand(1, dtype=float).item(), numpy.random.rand(), random.random(), os.getppid(), flush=True)"
    outer = f"import subprocess, sys\nfor _ in 'ab': subprocess.run([sys.executable, '-c', {draw!r}])\ninput()"
    with subprocess.Popen([sys.executable, "-c", outer], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        first, second = (program.stdout.readline().split() for _ in "ab")
        assert len({*first[:3], *second[:3]}) == 6 and int(first[3]) == int(second[3]) == program.pid
        assert program.pid in [child.pid for child in psutil.Process().children()]
        program.terminate()
        assert program.wait() == -signal.SIGTERM
