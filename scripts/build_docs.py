"""Build the site into _site/ with Quarto: the manual, every notebook with its stored outputs, and the reference.

No notebook is run, and the site needs no network.
"""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml
from outputs import ROOT, notebooks
from site_notebooks import as_page, fenced
from site_reference import reference
from site_sidebar import sidebar

# Code is matched first, so that what looks like a link in it is passed over.
CODE_OR_LINK = re.compile(
    r"""(?P<ticks>`+).*?(?P=ticks) | (?P<before>\]\(|\b(?:href|src)=")(?P<target>[\w./-]+)(?=[)"\# ])""",
    re.DOTALL | re.VERBOSE,
)
MEDIA = {".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".wav", ".mp3", ".ogg", ".mp4", ".webm"}
HTML = {
    "theme": {"light": ["cosmo", "site.scss"], "dark": ["darkly", "site.scss"]},
    "respect-user-color-scheme": True,
    # The pages are written for GitHub and Jupyter, so their lists, anchors and punctuation are read in that way.
    "from": "markdown+gfm_auto_identifiers+lists_without_preceding_blankline-citations-smart-subscript-superscript",
    "html-math-method": "mathml",  # which browsers draw without a script
    "html-table-processing": "none",
    "tbl-colwidths": False,
    "highlight-style": "github",
    "toc": True,
    "toc-depth": 4,
    "grid": {"sidebar-width": "290px", "body-width": "960px", "margin-width": "230px"},
}


def name_in_site(file: Path) -> Path:
    """The page that shows a file of the repository. A picture or a recording keeps its name."""
    name = file.relative_to(ROOT)
    if name.name == "README.md":
        return name.with_name("index.md")
    if file.suffix in (".md", ".ipynb"):
        return name.with_suffix(".md")
    return name if file.suffix in MEDIA else Path(f"{name}.md")


def first_file(folder: Path) -> Path:
    """What a link to a folder leads to."""
    return min([*folder.glob("README.md")] or [*folder.glob("*.ipynb")] or folder.glob("[!_.]*.*"))


def write_page(site: Path, name: Path, text: str, waiting: list[Path]) -> None:
    """Write `text` with its first heading as its title. The files that it links to are added to `waiting`."""

    def relink(found: re.Match[str]) -> str:
        if found["target"] is None:
            return found[0]
        file = (ROOT / name.parent / found["target"]).resolve()
        if not file.exists():
            raise FileNotFoundError(f"{name} links to {found['target']}, which is not in the repository.")
        waiting.append(first_file(file) if file.is_dir() else file)
        return found["before"] + os.path.relpath(name_in_site(waiting[-1]), name.parent)

    title, _, body = CODE_OR_LINK.sub(relink, text).partition("\n")
    (site / name).parent.mkdir(parents=True, exist_ok=True)
    (site / name).write_text(f"---\n{yaml.safe_dump({'title': title.lstrip('# ')})}---\n{body}\n", encoding="utf-8")


def write_sources(site: Path) -> None:
    """Write Quarto's project: the pages, whatever they link to, and the configuration."""
    waiting = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *notebooks()]
    for name, text in (pages := reference()).items():
        write_page(site, Path(name), text, waiting)
    while waiting:
        name = name_in_site(file := waiting.pop())
        if (site / name).exists():
            continue
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in MEDIA:
            shutil.copy(file, site / name)
        elif file.suffix == ".ipynb":
            write_page(site, name, as_page(file, site / name), waiting)
        elif file.suffix == ".md":
            write_page(site, name, file.read_text(encoding="utf-8"), waiting)
        else:
            listing = fenced(file.read_text(encoding="utf-8"), "python" if file.suffix == ".py" else "text")
            write_page(site, name, f"# `{file.relative_to(ROOT)}`\n\n{listing}", waiting)

    contents = {"style": "docked", "collapse-level": 1, "contents": sidebar(list(pages))}
    search = {"show-item-context": "parent"}  # since several chapters have pages of the same title
    written = sorted(page.relative_to(site).as_posix() for page in site.rglob("*.md"))  # also those in hidden folders
    config = {
        "project": {"type": "website", "output-dir": "_site", "render": written},
        "website": {"title": "trainlab", "search": search, "page-navigation": True, "sidebar": contents},
        "format": {"html": HTML},
    }
    (site / "_quarto.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    shutil.copy(Path(__file__).with_name("site.scss"), site)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_sources(Path(folder))
        subprocess.run(["quarto", "render", folder], check=True)
        shutil.rmtree(ROOT / "_site", ignore_errors=True)
        shutil.move(Path(folder, "_site"), ROOT / "_site")
    print("The site starts at _site/index.html. Its search needs a server, such as: python3 -m http.server -d _site")
