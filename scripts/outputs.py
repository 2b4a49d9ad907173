"""The outputs that are stored in the notebooks, so that a reader sees the pictures without running anything.

    python scripts/outputs.py refresh [NOTEBOOK ...]   run the notebooks that draw, and store what they show
    python scripts/outputs.py clear                    remove the outputs of all other notebooks
    python scripts/outputs.py check                    fail unless the stored outputs are fit to commit

Every experiment draws. A notebook of the source draws if one of its examples imports matplotlib.
The picture of a cell that is tagged `gallery` is also written to docs/gallery/, for the README.
A cell that is tagged `not-stored` is run, but keeps no outputs.
"""

import base64
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import PIL.Image
from nbclient import NotebookClient
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("TRAINLAB_DATA", ROOT.parent / "shared" / "data")).absolute()
MOST_MEGABYTES = 15
IMPORTS_MATPLOTLIB = re.compile(r"^(import|from) matplotlib", re.MULTILINE)
MACHINE_PATH = re.compile(r"/(home|Users|root|tmp|var|opt|work|mnt)/|site-packages")
EMBEDDED_FILE = re.compile(r";base64,[\w+/=]+")


def notebooks(root: Path = ROOT) -> list[Path]:
    return sorted(file for file in root.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in file.parts)


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def outputs_of(notebook: NotebookNode) -> list[NotebookNode]:
    return [output for cell in code_cells(notebook) for output in cell.outputs]


def pictures_in(outputs: list[NotebookNode]) -> list[bytes]:
    return [base64.b64decode(output.data["image/png"]) for output in outputs if "image/png" in output.get("data", {})]


def draws(notebook: NotebookNode, file: Path) -> bool:
    examples = (cell.source for cell in code_cells(notebook) if not cell.source.startswith("#| export"))
    return file.parent.name == "experiments" or any(IMPORTS_MATPLOTLIB.search(source) for source in examples)


def with_a_palette(png: str) -> str:
    """The same picture on white and in 256 colours, which takes about a third of the space."""
    picture, smaller = PIL.Image.open(io.BytesIO(base64.b64decode(png))).convert("RGBA"), io.BytesIO()
    opaque = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    opaque.quantize(method=PIL.Image.Quantize.MAXCOVERAGE, kmeans=1).save(smaller, "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def is_worth_storing(output: NotebookNode) -> bool:
    """Warnings name paths, and a widget needs its kernel."""
    data = output.get("data", {})
    if output.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in data:
        return False
    return not data or any(data.values())


def gallery_of(notebook: NotebookNode, file: Path, root: Path) -> dict[Path, bytes]:
    """The notebook's picture for the README, if it has one, under the path where that belongs."""
    cells = (cell for cell in code_cells(notebook) if has_tag(cell, "gallery"))
    return {root / f"docs/gallery/{file.stem}.png": picture for cell in cells for picture in pictures_in(cell.outputs)}


def refresh(file: Path, root: Path = ROOT) -> None:
    notebook = nbformat.read(file, 4)
    if not draws(notebook, file):
        return
    print(f"Running {file}", flush=True)
    metadata = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook, kernel_name="python3", timeout=None, record_timing=False, coalesce_streams=True
        )
        variables = {"OMP_NUM_THREADS": "1", "TRAINLAB_DATA": str(DATA), "TRAINLAB_CACHE": f"{folder}/cache"}
        client.execute(cwd=folder, env=os.environ | variables)
    without_paths = nbformat.writes(notebook).replace(f"{folder}/", "").replace(f"{DATA}/", "$TRAINLAB_DATA/")
    notebook = nbformat.reads(without_paths, 4)
    notebook.metadata = metadata
    for cell in code_cells(notebook):
        cell.outputs = [] if has_tag(cell, "not-stored") else list(filter(is_worth_storing, cell.outputs))
        for data in (output.data for output in cell.outputs if "image/png" in output.get("data", {})):
            data["image/png"] = with_a_palette(data["image/png"])
            data.pop("image/jpeg", None)  # Pillow offers each picture in both formats
    nbformat.write(notebook, file)
    for path, picture in gallery_of(notebook, file, root).items():
        path.write_bytes(picture)


def clear(file: Path) -> None:
    notebook = nbformat.read(file, 4)
    if outputs_of(notebook) and not draws(notebook, file):
        for cell in code_cells(notebook):
            cell.outputs = []
        nbformat.write(notebook, file)


def text_of(output: NotebookNode) -> str:
    """All that can be read in an output, without its pictures and sounds."""
    texts = [str(value) for kind, value in output.get("data", {}).items() if not kind.startswith("image/")]
    return EMBEDDED_FILE.sub("", "\n".join([output.get("text", ""), *texts]))


def problems(root: Path = ROOT) -> list[str]:
    found, size = [], 0
    for file in notebooks(root):
        notebook, name = nbformat.read(file, 4), file.relative_to(root)
        outputs, remedy = outputs_of(notebook), f"Run `make outputs NOTEBOOKS={name}`."
        size += len(json.dumps(outputs))
        if outputs and not draws(notebook, file):
            found.append(f"{name} holds outputs, and does not draw. Run `make export`.")
        if draws(notebook, file) and not pictures_in(outputs):
            found.append(f"{name} draws, and holds no picture. {remedy}")
        if any(output.output_type == "error" for output in outputs):
            found.append(f"{name} holds an error. {remedy}")
        if any(MACHINE_PATH.search(text_of(output)) for output in outputs):
            found.append(f"{name} shows a path of the machine that ran it. Show something else, and refresh it.")
        for path, picture in gallery_of(notebook, file, root).items():
            if not path.is_file() or path.read_bytes() != picture:
                found.append(f"{name} has another picture than {path.relative_to(root)}. {remedy}")
    if size > MOST_MEGABYTES * 1e6:
        found.append(f"The outputs take {size / 1e6:.1f} MB. Make some smaller, to fit in {MOST_MEGABYTES} MB.")
    return found


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["refresh", *names]:
            for file in [Path(name).resolve() for name in names] or notebooks():
                refresh(file)
        case ["clear"]:
            for file in notebooks():
                clear(file)
        case ["check"]:
            sys.exit("\n".join(problems()) or None)
        case _:
            sys.exit(__doc__)
