"""Write constraints.txt anew, from the newest versions that settings.ini allows. Installs nothing.

Each pin holds only for this Python version and platform, so that it cannot stop an install on another.
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = "# The environment that `make` installs and CI tests. `make constraints` rewrites this file.\n"


def constraints(report: dict) -> str:
    """The file's text, from pip's report of what it would install."""
    here = report["environment"]
    marker = " and ".join(
        f'{name} == "{here[name]}"' for name in ("python_version", "sys_platform", "platform_machine")
    )
    packages = (entry["metadata"] for entry in report["install"] if not entry["is_direct"])
    pins = {package["name"].lower().replace("_", "-"): package["version"].partition("+")[0] for package in packages}
    return HEADER + "".join(f"{name}=={version} ; {marker}\n" for name, version in sorted(pins.items()))


if __name__ == "__main__":
    resolve = ["pip", "install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-", ".[dev]"]
    printed = subprocess.run([sys.executable, "-m", *resolve], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    (ROOT / "constraints.txt").write_text(constraints(json.loads(printed)))
