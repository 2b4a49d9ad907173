"""Install the wheel, the sdist and the git URL, each into a clean environment, and run the main job there.

    python scripts/check_installs.py [wheel|sdist|git ...]

It takes the last commit, and for each way a few minutes and the disk space of PyTorch.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOK = """
import nbformat, nbclient, trainlab as tl
assert "site-packages" in tl.__file__
notebook = nbformat.read("first_recipe.ipynb", 4)
(cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
cell.source += "\\nprocesses, steps = 2, 50"
nbclient.execute(notebook)
run = tl.Run("runs/first_recipe")
assert (run.status, run.settings["processes"]) == ("finished", 2)
"""


def try_out(requirement: str, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        path = f"{folder}/env/bin{os.pathsep}{os.defpath}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "PATH": path
        }

        def run(*words: str, status: int = 0) -> str:
            done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
            if done.returncode != status:
                sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
            return done.stdout + done.stderr

        run("pip", "install", "--no-compile", "ipykernel==6.17.1", "nbclient")  # the kernel that Colab has
        run("pip", "install", "--no-compile", requirement)
        if "ipykernel==6.17.1" not in run("pip", "freeze"):
            sys.exit("Installing trainlab replaced the notebook's kernel.")
        run("trainlab", "train", "segmentation", "--steps", "20")
        # These need the package's data files: the view's script, the old presets, Jupyter's config and the template.
        run("trainlab", "report", "runs/segmentation")
        run("trainlab", "check", "text", "--preset", "demo-0.1", "--data", "short-brackets")
        run("test", "-f", "env/etc/jupyter/jupyter_server_config.d/trainlab.json")
        run("trainlab", "new", "--project", "discs", "--out", "project")
        run("env", "--chdir=project", "trainlab", "train", "discs.experiment:experiment", "--steps", "2")
        run("trainlab", "new")
        run("python", "-c", NOTEBOOK)
        if "pip install 'trainlab[speech]'" not in run("trainlab", "train", "speech", status=2):
            sys.exit("A missing extra was not named.")
        print(f"{requirement} installs and trains.\n{run('trainlab', 'doctor')}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run(["git", "clone", "--quiet", ROOT, clone := Path(temporary, "clone")], check=True)
        subprocess.run([sys.executable, "-m", "build", clone], check=True, stdout=subprocess.DEVNULL)
        ways = {
            "wheel": next(clone.glob("dist/*.whl")),
            "sdist": next(clone.glob("dist/*.tar.gz")),
            "git": f"git+{ROOT.as_uri()}",
        }
        for way in sys.argv[1:] or ways:
            try_out(str(ways[way]), Path(temporary))
