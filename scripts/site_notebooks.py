"""A notebook as a page of the site: its prose, its code and its stored outputs, in Quarto's Markdown."""

import base64
import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from outputs import text_of

DIRECTIVE = re.compile(r"^#\|.*\n?", re.MULTILINE)
TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def fenced(text: str, attributes: str) -> str:
    """A code block, whose fence is longer than any in `text`."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{attributes}\n{text}\n{fence}"


def as_markdown(output: NotebookNode, picture: Path) -> str:
    """What Jupyter shows of an output: its HTML, else its picture, else its text. A picture is saved as `picture`."""
    data = output.get("data", {})
    if data.get("text/html", "").strip():
        return fenced(data["text/html"], "{=html}")
    if "image/png" in data:
        picture.write_bytes(base64.b64decode(data["image/png"]))
        width = output.metadata.get("image/png", {}).get("width")
        size = f' width="{width}"' if width else ""
        return fenced(f'<img src="{picture.name}" alt="What the code above draws"{size}>', "{=html}")
    text = TERMINAL_CODE.sub("", text_of(output)).strip("\n")
    return fenced(text, "text") if text.strip() else ""


def as_page(file: Path, page: Path) -> str:
    """The notebook `file` without nbdev's directives. Its pictures are saved beside `page`.

    An exported cell is headed with its module's file, and has the anchor `cell-ID` for the reference to link to.
    """
    parts, module = [], ""
    for cell in nbformat.read(file, 4).cells:
        if cell.cell_type == "markdown":
            parts.append(cell.source)
            continue
        if target := re.match(r"#\| default_exp (\S+)", cell.source):
            module = f"trainlab/{target[1].replace('.', '/')}.py"
        if code := DIRECTIVE.sub("", cell.source).strip():
            if cell.source.startswith("#| export"):
                block = fenced(code, f'{{.python filename="{module}"}}')
                parts.append(f"::: {{#cell-{cell.id}}}\n{block}\n:::")
            else:
                parts.append(fenced(code, "python"))
        for number, output in enumerate(cell.get("outputs", [])):
            if shown := as_markdown(output, page.with_name(f"{page.stem}-{cell.id}-{number}.png")):
                parts.append(f"::: output\n{shown}\n:::")
    return "\n\n".join(parts)
