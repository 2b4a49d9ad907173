"""The site's reference: the signature and the docstring of each name that stays compatible, and where it is defined.

The names are those of "What stays compatible" in docs/install.md.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Container
from dataclasses import is_dataclass
from importlib import import_module
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import nbformat
from outputs import ROOT, code_cells
from site_notebooks import fenced

import trainlab as tl
from trainlab.builtin import BUILTINS
from trainlab.cli.options import options_of

COMMANDS = ("experiment", "check", "prepare", "evaluate", "sample")
LINE_LENGTH = 88


def as_prose(text: str) -> str:
    """Text of a docstring as Markdown. Backticks keep their meaning, and other signs lose theirs."""
    return re.sub(r"(`[^`]*`)|([\\*_<>$|#\[\]])", lambda found: found[1] or f"\\{found[2]}", text)


def type_as_text(kind: Any) -> str:
    """An annotation, without the modules of its names and without the checks that `Annotated` adds."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return type_as_text(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(type_as_text, arguments)))
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if origin is not None and arguments:
        return f"{origin.__name__}{type_as_text(list(arguments))}"
    if isinstance(kind, list):
        return f"[{', '.join(map(type_as_text, kind))}]"
    if kind is NoneType or kind is ...:
        return "None" if kind is NoneType else "..."
    return getattr(kind, "__name__", None) or getattr(kind, "__forward_arg__", str(kind))


def argument_as_text(argument: inspect.Parameter, with_type: bool) -> str:
    text = {argument.VAR_POSITIONAL: "*", argument.VAR_KEYWORD: "**"}.get(argument.kind, "") + argument.name
    if with_type:
        text += f": {type_as_text(argument.annotation)}"
    if argument.default is not argument.empty:
        default = getattr(argument.default, "__name__", None) or re.sub(r"<.*>", "...", repr(argument.default))
        text += f" = {default}" if with_type else f"={default}"
    return text


def arguments_of(thing: Any) -> list[inspect.Parameter]:
    if isinstance(thing, type) and issubclass(thing, Exception):
        return []
    return [one for one in inspect.signature(thing).parameters.values() if one.name != "self" and one.name[0] != "_"]


def signature_of(name: str, thing: Any, with_types: bool) -> str:
    if isinstance(thing, property):
        return f"{name}: {type_as_text(inspect.signature(thing.fget).return_annotation)}"
    parts = []
    for argument in arguments_of(thing):
        if argument.kind is argument.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        parts.append(argument_as_text(argument, with_types and argument.annotation is not argument.empty))
    if isinstance(thing, type):
        start, end = f"class {name}(", ")"
    else:
        start, end = f"{name}(", f") -> {type_as_text(inspect.signature(thing).return_annotation)}"
    if len(whole := start + ", ".join(parts) + end) <= LINE_LENGTH:
        return whole
    lines = [f"{part}," for part in parts] if with_types else textwrap.wrap(", ".join(parts), LINE_LENGTH - 4)
    return "\n".join([start, *(f"    {line}" for line in lines), end])


def our_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("trainlab.")]


def meanings_of(thing: Any) -> dict[str, str]:
    """What is said of each argument: on a line `name: …` of the docstring, or in a comment after a field."""
    if isinstance(thing, property) or not arguments_of(thing):
        return {}
    meanings = {}
    for base in reversed(our_classes(thing)) if is_dataclass(thing) else ():
        meanings |= re.findall(r"^    ([a-z]\w*): .*?  # (.*)", inspect.getsource(base), flags=re.MULTILINE)
    return meanings | {name: option.help for name, option in options_of(thing).items() if option.help}


def place_of(thing: Any) -> str:
    """A link to the cell that defines `thing`, which nbdev names in a comment above that cell's export."""
    lines, number = inspect.findsource(inspect.unwrap(thing.fget if isinstance(thing, property) else thing))
    notebook, cell = re.findall(r"^# %% [./]*(\S+\.ipynb) #(\S+)", "".join(lines[:number]), flags=re.MULTILINE)[-1]
    return f"[{as_prose(notebook)}](../{notebook}#cell-{cell})"


def heading(level: int, name: str, anchor: str) -> str:
    return f"{'#' * level} {as_prose(name)} {{#{anchor}}}"


def entry(name: str, thing: Any, level: int, prefix: str) -> str:
    """The section on one function, class, method or property. Its anchor is `prefix` and `name` together."""
    meanings = meanings_of(thing)
    prose = [line for line in (inspect.getdoc(thing) or "").splitlines() if line.partition(": ")[0] not in meanings]
    parts = [
        heading(level, name, prefix + name),
        fenced(signature_of(name.rpartition(".")[2], thing, with_types=not meanings), "python"),
        as_prose("\n".join(prose)),
    ]
    if meanings:
        rows = [
            f"| `{argument_as_text(argument, with_type=True)}` | {as_prose(meanings.get(argument.name, ''))} |"
            for argument in arguments_of(thing)
        ]
        parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    return "\n\n".join([*parts, f"[Defined in {place_of(thing)}]{{.defined-in}}"])


def members_of(cls: type) -> dict[str, Any]:
    """The public methods and properties that trainlab gives a class, its own before the inherited ones."""
    return {
        name: getattr(cls, name)
        for base in our_classes(cls)
        for name, value in vars(base).items()
        if name[0] != "_" and (isinstance(value, property) or inspect.isroutine(value))
    }


def entries(name: str, thing: Any, level: int = 2, prefix: str = "", only: Container[str] | None = None) -> list[str]:
    """The sections on `thing` and, for a class, on its members, or on those of them that are in `only`."""
    members = members_of(thing) if isinstance(thing, type) else {}
    shown = {f"{name}.{member}": value for member, value in members.items() if only is None or member in only}
    return [entry(name, thing, level, prefix), *(entry(*member, level + 1, prefix) for member in shown.items())]


def by_module(names: dict[str, list[str]]) -> list[str]:
    """A section for each module, with those of its `names`."""
    parts = []
    for module in names:
        parts.append(heading(2, module, module))
        for name in names[module]:
            if callable(thing := getattr(import_module(module), name)):
                parts += entries(name, thing, level=3, prefix=f"{module}.")
            else:
                parts += [heading(3, name, f"{module}.{name}"), fenced(f"{name} = {thing!r}", "python")]
    return parts


def top_level_page() -> list[str]:
    names = sorted((name for name in dir(tl) if name[0] != "_"), key=str.lower)
    return [
        "# The names under `tl`",
        "These are there after `import trainlab as tl`. Like all names of this reference, they "
        "[stay compatible](../docs/install.md#what-stays-compatible).",
        *(section for name in names for section in entries(f"tl.{name}", getattr(tl, name))),
    ]


def supported_blocks() -> dict[str, list[str]]:
    """The names in the tables of docs/blocks.md, by module."""
    sections = re.split(r"^## ", (ROOT / "docs/blocks.md").read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]
    return {one.split("`")[1]: re.findall(r"^\| `(\w+)\(", one, flags=re.MULTILINE) for one in sections}


def blocks_page() -> list[str]:
    introduction = "[The manual](../docs/blocks.md) shows a model that is made from these."
    return ["# `trainlab.blocks`", introduction, *by_module(supported_blocks())]


def recipe_page(name: str) -> list[str]:
    builtin, prefix = BUILTINS[name], f"{name}."
    commands = builtin.module("commands")
    manual = (ROOT / "docs/methods.md").read_text(encoding="utf-8")  # it names the methods that a subclass may replace
    replaceable = set(re.findall(r"`(?:recipe\.)?(\w+)[`(]", manual)) - set(COMMANDS)
    parts = [
        f"# `trainlab.recipes.{name}`",
        f"The functions are in the module `commands`, `Config` is in `config`, and `{builtin.class_name}` is in "
        f"`recipe`. The arguments of the functions and the fields of `Config` are also flags of the "
        f"[command line](../docs/cli.md). The manual has [a page on this recipe](../docs/{name}.md), and says how to "
        "[replace the methods of its class](../docs/methods.md).",
    ]
    parts += [entry(one, getattr(commands, one), 2, prefix) for one in COMMANDS if hasattr(commands, one)]
    parts += entries("Config", builtin.module("config").Config, prefix=prefix, only=())
    return parts + entries(builtin.class_name, builtin.recipe_class(), prefix=prefix, only=replaceable)


def imported_by_starters() -> list[tuple[str, str]]:
    """The module and the name of all that the notebooks of `trainlab new` import from trainlab's modules."""
    found = set()
    for file in ROOT.glob("nbs/experiments/*.ipynb"):
        source = "\n".join(cell.source for cell in code_cells(nbformat.read(file, 4)))
        for line in re.findall(r"^from trainlab\.\S+ import (?:\([^)]*\)|.*)", source, flags=re.MULTILINE):
            statement = ast.parse(line).body[0]
            found |= {(statement.module, alias.name) for alias in statement.names}
    return sorted(found)


def starters_page() -> list[str]:
    elsewhere = {*COMMANDS, "Config", *(builtin.class_name for builtin in BUILTINS.values())}
    elsewhere |= {name for names in supported_blocks().values() for name in names}
    names: dict[str, list[str]] = {}
    for module, name in imported_by_starters():
        if name not in elsewhere:
            names.setdefault(module, []).append(name)
    introduction = "The notebooks that `trainlab new` writes also import these names."
    return ["# What the starters import", introduction, *by_module(names)]


def reference() -> dict[str, str]:
    """The pages in order, by their path in the site."""
    recipes = {name: recipe_page(name) for name in BUILTINS}
    pages = {"tl": top_level_page(), "blocks": blocks_page(), **recipes, "starters": starters_page()}
    return {f"reference/{name}.md": "\n\n".join(parts) for name, parts in pages.items()}
