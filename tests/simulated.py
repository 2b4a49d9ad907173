"""Run code on a simulated `cuda:0`, which computes on the CPU and counts the calls that would wait for a GPU.

The simulator relies on private interfaces of one build of PyTorch, so it is kept beside the checkout and not in it. It
cannot be removed from a process again, so each use has an interpreter of its own.
"""

import importlib.util
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).resolve().parent
TOOL = TESTS.parents[1] / "shared" / "tools" / "simulated_cuda.py"
TORCH = "2.14.1"


def reason_to_skip():
    if not TOOL.is_file():
        return f"the simulated device is not at {TOOL}"
    if torch.__version__.partition("+")[0] != TORCH or torch.version.cuda is None:
        return f"the simulated device needs the CUDA wheel of torch {TORCH}, not {torch.__version__}"
    return ""


needs_simulated_device = pytest.mark.skipif(bool(reason_to_skip()), reason=reason_to_skip())


def install():
    """Give this process the device, and return the simulator's module with its `waits`, `launches` and `options`."""
    spec = importlib.util.spec_from_file_location(TOOL.stem, TOOL)
    tool = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tool)
    tool.install()
    torch.cuda.get_device_name = lambda *_: "Simulated GPU"
    leave_the_device_as_threads_end()
    return tool


def leave_the_device_as_threads_end():
    """The simulator gives each thread a dispatch mode, and never takes it back.

    C++ would then release the mode after `join` has returned, which needs the GIL. If the interpreter is shutting down
    by then, the process aborts with "terminate called without an active exception".
    """
    run = threading.Thread._bootstrap_inner

    def run_and_leave(thread):
        try:
            run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = run_and_leave


def forbid_waits_on_request(tool):
    """Stand in for `torch.cuda.set_sync_debug_mode`, which makes a wait an error."""
    count = tool._wait

    def refuse(what):
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    torch.cuda.set_sync_debug_mode = lambda mode: setattr(tool, "_wait", refuse if mode == "error" else count)


def run_simulated(script, *args, timeout=600):
    """Run Python source in a fresh interpreter, with `args` in `sys.argv[1:]`, and return what it printed.

    The script finds the simulator's module under the name `simulated`, and can import the modules of this folder.
    """
    start = f"import simulated; simulated = simulated.install(); exec(compile({script!r}, '<script>', 'exec'))"
    paths = [str(TESTS), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, "-c", start, *map(str, args)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        pytest.fail(f"The script ended with status {done.returncode}:\n{done.stderr}", pytrace=False)
    return done.stdout
