"""The order of the book, as the sidebar shows it. A page is named by its path in the site."""

import re
from typing import Any

from outputs import ROOT, notebooks

from trainlab.builtin import BUILTINS

# A tutorial that is not named here comes after these.
TUTORIALS = ("first_recipe", "lab", "change_a_method", "gan", "ddpm", "finetune", "lora", "own_loop", "sweep")
# Each folder builds on those before it.
ENGINE = {
    "base": "Foundations",
    "contract": "What a user writes",
    "data": "Data",
    "store": "The run's directory",
    "train": "The step and the loop",
    "launch": "Worker processes",
    "session": "What a user calls",
}


def section(title: str, contents: list[Any]) -> dict[str, Any]:
    return {"section": title, "contents": contents}


def pages_in(folder: str) -> list[str]:
    """The pages of the notebooks that lie directly in `folder`."""
    return [
        file.relative_to(ROOT).with_suffix(".md").as_posix() for file in notebooks() if file.parent == ROOT / folder
    ]


def manual() -> list[str]:
    """The pages of docs/, in the order of the README's section "Manual", and then of the rest of the README."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    linked = re.findall(r"\((docs/\w+\.md)", readme.partition("## Manual")[2] + readme)
    return list(dict.fromkeys([*linked, *(f"docs/{file.name}" for file in sorted(ROOT.glob("docs/*.md")))]))


def tutorials() -> list[str]:
    pages = dict.fromkeys([*(f"nbs/experiments/{name}.md" for name in TUTORIALS), *pages_in("nbs/experiments")])
    return [page for page in pages if page not in {f"nbs/experiments/{name}.md" for name in BUILTINS}]


def chapter(recipe: str) -> dict[str, Any]:
    data = section("Reading your data", pages_in(f"nbs/recipes/{recipe}/data"))
    experiment = {"text": "The experiment", "href": f"nbs/experiments/{recipe}.md"}
    return section(recipe.title(), [*pages_in(f"nbs/recipes/{recipe}"), data, experiment])


def sidebar(reference: list[str]) -> list[Any]:
    folders = [section(f"{title} (`{name}/`)", pages_in(f"nbs/engine/{name}")) for name, title in ENGINE.items()]
    return [
        {"text": "Start", "href": "index.md"},
        section("Manual", manual()),
        section("Tutorials", tutorials()),
        *map(chapter, BUILTINS),
        section("The engine", [*pages_in("nbs/engine"), *folders, "nbs/01_builtin.md"]),
        section("Building blocks", pages_in("nbs/blocks")),
        section("The lab", pages_in("nbs/lab")),
        section("The command line", [*pages_in("nbs/cli"), "nbs/00___main__.md"]),
        section("Reference", reference),
    ]
