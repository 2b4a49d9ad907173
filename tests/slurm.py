"""A real Slurm with two nodes on loopback, and stand-ins for its commands that need no root."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from toys import eventually

CONFIGURATION = Path(__file__).resolve().parents[2] / "shared" / "tools" / "slurm.conf"


def ask(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True).stdout.strip()


@contextmanager
def real_slurm():
    if os.geteuid() or not CONFIGURATION.is_file() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip(f"needs root, {CONFIGURATION}, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("state", "spool-n1", "spool-n2"):
            (folder / name).mkdir()
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        text = CONFIGURATION.read_text().replace("DIR", str(folder))
        (folder / "slurm.conf").write_text(text + "SchedulerParameters=batch_sched_delay=0,sched_interval=1\n")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*words):
            daemon = stack.enter_context(subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        files = {"key-file": "key", "socket": "munge.sock", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        eventually((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        eventually(lambda: ask("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        stack.callback(lambda: ask("scancel", "--user=root") or eventually(lambda: not ask("squeue", "--noheader")))
        yield


# The stand-ins know one job at a time. It waits while the file `held` exists, and runs again after a requeue.
_STAND_INS = {
    "sbatch": """
        if grep -q -- '--partition' "$1"; then echo 'sbatch: error: invalid partition specified' >&2; exit 1; fi
        cp "$1" script; echo "$1" > command; echo PENDING > state
        (
            while [ "$(cat state)" = PENDING ]; do
                if [ -e held ]; then sleep 0.1; continue; fi
                echo RUNNING > state
                (cd "$OLDPWD"; SLURM_JOB_ID=7 SLURM_PROCID=0 exec bash "$HERE/script") >> log 2>&1 &
                echo $! > batch; wait
                if [ "$(cat state)" = COMPLETING ]; then echo PENDING > state; else echo COMPLETED > state; fi
            done
        ) > /dev/null 2>&1 &
        echo 'Submitted batch job 7'
    """,
    "squeue": 'echo "$(cat state)|Priority|$(cat command)"',
    "scancel": "echo CANCELLED > state",
    "scontrol": 'if [ "$1" = requeue ]; then echo COMPLETING > state; fi',
    "srun": """
        cd "$OLDPWD"; nodes=${1#--nodes=}
        while [[ $1 == --* ]]; do shift; done
        for node in $(seq 0 $((nodes - 1))); do SLURM_PROCID=$node "$@" & done
        wait
    """,
}


def install_stand_ins(folder, monkeypatch):
    folder.mkdir()
    for name, body in _STAND_INS.items():
        (folder / name).write_text(f'#!/bin/bash\nHERE="{folder}"; cd "$HERE"\n{body}\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]))
