import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import warm

from trainlab.cli.main import main

# Exact comparisons are made on the CPU. Tests marked `gpu` run their scripts with the devices as they were.
VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and waiting threads would spin
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
# A script's `pytest &` ignores SIGINT, and so would every program that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

all_children = psutil.Process.children


def children_without_servers(process, recursive=False):
    """The servers of `warm.py` are no part of a program's family."""
    return [child for child in all_children(process, recursive) if name_of(child) != warm.NAME]


def name_of(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


psutil.Process.children = children_without_servers


@pytest.fixture(autouse=True, scope="session")
def warm_starts():
    """Not at import, or xdist's own workers would start warm, and could start nothing cold."""
    warm.install()


@pytest.fixture(autouse=True)
def warm_unless_marked_cold(request):
    warm.enabled = request.node.get_closest_marker("cold") is None
    yield
    warm.enabled = True


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["TRAINLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def one_thread():
    """The number of threads changes how sums round, and Adam magnifies that where a gradient should be zero."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def gpu_environment():
    if not any(map(shutil.which, ("nvidia-smi", "rocm-smi"))) and "TRAINLAB_SIMULATE" not in os.environ:
        pytest.skip("needs a GPU")
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])  # trainlab need not be installed
    return environment if VISIBLE_DEVICES is None else environment | {"CUDA_VISIBLE_DEVICES": VISIBLE_DEVICES}


@pytest.fixture
def real_data():
    from toys import DATA

    if not DATA.is_dir():
        pytest.skip(f"no real data in {DATA}; set TRAINLAB_DATA")
    return DATA


@pytest.fixture
def downloadable():
    """Skips the test unless a model of the Hugging Face Hub can be had."""

    def downloadable(name):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "config.json")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error!r:.100}")
        return name

    return downloadable


@pytest.fixture
def call(capfd):
    def call(*words, status=0):
        capfd.readouterr()
        assert main([str(word) for word in words]) == status, capfd.readouterr().err
        printed, errors = capfd.readouterr()
        return errors if status else json.loads(printed) if "--json" in words else printed

    return call


@pytest.fixture
def start(tmp_path):
    """Start `script.py`, which trains into tmp_path/run, as the leader of a process group like a terminal's job."""
    started = []

    def start(launcher=(), **settings):
        words = [
            sys.executable,
            *launcher,
            Path(__file__).with_name("script.py"),
            tmp_path / "run",
            json.dumps(settings),
        ]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append(subprocess.Popen(words, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for caller in started:
        caller.kill()
        caller.communicate()
