"""Start Python programs by forking an interpreter that has imported PyTorch already, which saves seconds each time.

`install` puts this under `subprocess.Popen`. A server has imported `torch` and other slow libraries, but none of ours.
It is sent a program's arguments, environment, folder and descriptors, and forks twice. The caller adopts the orphan, so
it has a true child to wait for and to signal. Only a descendant can be adopted, so a script or a kernel gets a server
of its own for what it starts in turn. Any other command is started as usual.
"""

import builtins
import ctypes
import fcntl
import gc
import io
import os
import pickle
import resource
import runpy
import socket
import subprocess
import sys
import threading
import types
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

NAME = "warm-server"
ROOM = 4096  # bytes of a server's command line, which a program overwrites with its own
PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
# A server serves only programs that agree with it on the variables that Python and PyTorch read as they start.
READ_AT_START = ("PYTHON", "PYTORCH", "TORCH", "CUDA", "OMP_", "MKL_", "OPENBLAS_", "LD_", "LC_", "LANG", "TMPDIR")
READ_LATER = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTORCH_NVML", "TORCH_NCCL", "TORCHELASTIC", "TORCHINDUCTOR_CACHE_DIR")
OPTIONS = ("-P", "-u")

enabled = True
servers = {}  # a socket for each owning process and kind of environment
one_at_a_time = threading.Lock()
fork_exec = subprocess._fork_exec


class Program(NamedTuple):
    words: list[str]
    options: list[str]
    command: list[str]  # ["-c", code, ...], ["-m", module, ...] or [script, ...]
    environment: dict[str, str]
    folder: str
    descriptors: list[int]  # the numbers under which it expects those that are sent
    started: int  # the one that `Popen` waits to see closed
    group: int | None  # None for a session of its own


def prctl(option, value):
    assert ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def kind_of(environment):
    read = {k: v for k, v in environment.items() if k.startswith(READ_AT_START) and not k.startswith(READ_LATER)}
    limits = map(resource.getrlimit, (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE, resource.RLIMIT_AS))
    return os.getpid(), *sorted(read.items()), *limits


def install():
    if sys.platform == "linux":
        subprocess._fork_exec = start


def start(*arguments):
    """Takes the place of the call by which `Popen` makes a process, and returns that process's id."""
    words, _, close_fds, kept, folder, variables, stdin, _, _, stdout, _, stderr, _, started = arguments[:14]
    _, new_session, group, *identity, umask, preexec_fn = arguments[14:22]
    words, folder = [os.fsdecode(word) for word in words], os.path.abspath(folder or ".")
    environment = dict(os.environ if variables is None else (os.fsdecode(v).split("=", 1) for v in variables))
    first = next((n for n in range(1, len(words)) if words[n] not in OPTIONS), 0)
    if not (
        enabled
        and words[0] == sys.executable
        and (words[first] in ("-c", "-m") or (first and os.path.isfile(os.path.join(folder, words[first]))))
        and len(os.fsencode(" ".join(words))) < ROOM
        and environment.get("CUDA_VISIBLE_DEVICES") == ""
        and os.path.isdir(folder)
        and close_fds
        and (identity, umask, preexec_fn) == ([None] * 3, -1, None)
    ):
        return fork_exec(*arguments)
    sent = {n: n if given == -1 else given for n, given in enumerate((stdin, stdout, stderr))} | {n: n for n in kept}
    group = None if new_session else os.getpgrp() if group == -1 else group
    program = Program(words, words[1:first], words[first:], environment, folder, list(sent), started, group)
    with one_at_a_time:
        kind = kind_of(environment)
        server = servers.pop(kind, None) or new_server(environment)  # one that is interrupted is not asked again
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            socket.send_fds(server, [pickle.dumps(tuple(program))], list(sent.values()))
            process = int(server.recv(32))
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0)
        servers[kind] = server
    return process


def new_server(environment):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    environment = {name: value for name, value in environment.items() if name != "PYTHONPATH"}
    words = [sys.executable, __file__, "." * ROOM]  # too long for `start` to serve
    with theirs:
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        process = subprocess.Popen(words, stdin=theirs, env=environment, cwd="/", process_group=0, **quiet)
    threading.Thread(target=process.wait, daemon=True).start()
    assert ours.recv(32) == b"ready", "the server of tests/warm.py could not import PyTorch"
    return ours


def serve():
    """Answer on descriptor 0 until the owner has gone. This returns only in a new process, with what it is to run."""
    prctl(PR_SET_NAME, NAME.encode())
    owner = socket.socket(fileno=0)
    while True:
        message, received, *_ = socket.recv_fds(owner, 2**20, 250)
        if not message:
            os._exit(0)
        reading, writing = os.pipe()
        adopted, announce = os.pipe()
        if not (middle := os.fork()):
            if process := os.fork():
                os.write(writing, b"%d" % process)
                os._exit(0)
            os.close(announce)
            os.read(adopted, 1)  # so that the program never sees any parent but its caller
            for descriptor in (reading, writing, adopted):
                os.close(descriptor)
            owner.detach()
            return Program(*pickle.loads(message)), received
        for descriptor in (writing, adopted, *received):
            os.close(descriptor)
        os.waitpid(middle, 0)
        os.close(announce)
        owner.send(os.read(reading, 32))
        os.close(reading)


def take_place(program, received):
    """Take the program's descriptors and its process group."""
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(program.descriptors) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(spare, program.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.setsid() if program.group is None else os.setpgid(0, program.group)


def fork_server(program):
    """Leave a copy of this still unused interpreter behind as the program's server. Returns True in the copy."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if server := os.fork():
        os.setpgid(server, server)  # out of reach of the signals for the program's group
        theirs.close()
        servers[kind_of(program.environment)] = ours
        return False
    with ours, theirs, open(os.devnull, "w") as nowhere:
        for number, file in enumerate((theirs, nowhere, nowhere)):
            os.dup2(file.fileno(), number)
    for descriptor in program.descriptors[3:]:
        os.close(descriptor)
    return True


def show_command_line(words):
    """Write where `ps` and psutil read."""
    begin, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(begin, b"\0".join(map(os.fsencode, words)).ljust(end - begin, b"\0"), end - begin)
    prctl(PR_SET_NAME, os.fsencode(Path(words[0]).name))


def run(program, set_by_imports):
    """Do what Python does when it starts. What it does at the end, it does here too."""
    show_command_line(program.words)
    os.chdir(program.folder)
    os.environ.clear()
    os.environ.update(set_by_imports | program.environment)
    sys.modules["numpy"].random.seed()  # `random` seeds itself anew after a fork
    sys.modules["torch"].default_generator.seed()

    unbuffered = "-u" in program.options or bool(os.environ.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        raw = open(number, "wb" if number else "rb", 0 if number and unbuffered else -1, closefd=False)  # noqa: SIM115
        by_line = number == 2 or raw.isatty()
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, line_buffering=by_line, write_through=unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)

    how, *rest = program.command
    first = {"-c": "", "-m": os.getcwd()}.get(how, os.path.dirname(os.path.realpath(how)))
    added = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    sys.path[:] = [first] * ("-P" not in program.options) + list(dict.fromkeys(added + sys.path))
    sys.path_importer_cache.clear()
    sys.orig_argv, sys.argv = program.words, [how, *(rest[1:] if how in ("-c", "-m") else rest)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    install()
    os.close(program.started)
    if how == "-m":
        runpy._run_module_as_main(rest[0])
    elif how == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(how)
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        exec(compile(Path(how).read_bytes(), main.__file__, "exec"), vars(main))


def main():
    with suppress(ValueError):
        sys.path.remove(os.path.dirname(os.path.realpath(__file__)))
    before = set(os.environ)
    gc.disable()
    import nbformat  # noqa: F401  a rank that imports a test's module would spend seconds on this and on pandas
    import numpy.random  # noqa: F401
    import pandas  # noqa: F401
    import torch._dynamo  # noqa: F401

    gc.freeze()
    gc.enable()
    set_by_imports = {name: value for name, value in os.environ.items() if name not in before}
    os.write(0, b"ready")
    while True:
        program, received = serve()
        take_place(program, received)
        if "-P" in program.options or not fork_server(program):  # trainlab's own processes, with -P, fork the rest
            return run(program, set_by_imports)


if __name__ == "__main__":
    main()
