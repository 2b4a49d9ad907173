#!/bin/sh
# Create .venv with the Python given as $1, or say plainly why that cannot be done.
python=$1
fail() { echo "$*" >&2; exit 1; }

.venv/bin/python -m pip --version >/dev/null 2>&1 && exit 0

command -v "$python" >/dev/null 2>&1 ||
    fail "$python was not found. Install Python 3.11 or newer, or name one: make PYTHON=/path/to/python3"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    fail "trainlab needs Python 3.11 or newer, and $python is $("$python" --version 2>&1). Name another: make PYTHON=python3.12"
"$python" -c 'import venv, ensurepip' 2>/dev/null ||
    fail "$python cannot make virtual environments: it lacks venv. On Debian or Ubuntu: sudo apt install python3-venv"
"$python" -m venv --clear .venv
