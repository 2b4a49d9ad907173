"""The site's reference: the signature and the docstring of each public name, and where it is defined.

The names are those of tests/public.json, which records what stays compatible.
"""

import inspect
import json
import re
import textwrap
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from outputs import ROOT
from site_notebooks import fenced

from trainlab.builtin import BUILTINS
from trainlab.cli.options import options_of

LINE_LENGTH = 100
FIRST_MODULES = ("commands", "config", "recipe")  # of a recipe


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


def comments_in(cls: type) -> dict[str, str]:
    """The comment after each field or attribute of a class, and of its bases in trainlab."""
    sources = (inspect.getsource(base) for base in reversed(cls.__mro__) if base.__module__.startswith("trainlab."))
    return dict(re.findall(r"^    (\w+)(?::| =) .*?  # (.*)", "".join(sources), flags=re.MULTILINE))


def meanings_of(thing: Any) -> dict[str, str]:
    """What is said of each argument: on a line `name: …` of the docstring, or in a comment after a field."""
    if isinstance(thing, property) or not (arguments := arguments_of(thing)):
        return {}
    said = comments_in(thing) if isinstance(thing, type) else {}
    said |= {name: option.help for name, option in options_of(thing).items() if option.help}
    return {argument.name: said[argument.name] for argument in arguments if argument.name in said}


def place_of(thing: Any) -> str:
    """A link to the cell that defines `thing`, which nbdev names in a comment above that cell's export."""
    lines, number = inspect.findsource(inspect.unwrap(thing.fget if isinstance(thing, property) else thing))
    notebook, cell = re.findall(r"^# %% [./]*(\S+\.ipynb) #(\S+)", "".join(lines[:number]), flags=re.MULTILINE)[-1]
    return f"[{as_prose(notebook)}](../{notebook}#cell-{cell})"


def description_of(name: str, thing: Any) -> list[str]:
    """The paragraphs on a function, a class, a method or a property."""
    meanings = meanings_of(thing)
    prose = [line for line in (inspect.getdoc(thing) or "").splitlines() if line.partition(": ")[0] not in meanings]
    parts = [fenced(signature_of(name, thing, with_types=not meanings), "python"), as_prose("\n".join(prose))]
    if meanings:
        rows = [
            f"| `{argument_as_text(argument, with_type=True)}` | {as_prose(meanings.get(argument.name, ''))} |"
            for argument in arguments_of(thing)
        ]
        parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    return [*parts, f"[Defined in {place_of(thing)}]{{.defined-in}}"]


def find(name: str) -> Any:
    return resolve_name(re.sub(r"^tl\b", "trainlab", name))


def entry(name: str, title: str, level: int) -> list[str]:
    """The section on a public name, which is also its anchor."""
    owner, _, last = name.rpartition(".")
    heading = f"{'#' * level} {as_prose(title)} {{#{name}}}"
    if callable(thing := find(name)) or isinstance(thing, property):
        return [heading, *description_of(last, thing)]
    comment = comments_in(find(owner)).get(last, "") if isinstance(find(owner), type) else ""
    return [heading, fenced(f"{last} = {thing!r}" + f"  # {comment}" * bool(comment), "python")]


def public_names() -> list[str]:
    """The recorded names that can be imported. The record also has flags, presets and the fields of results."""
    recorded = json.loads((ROOT / "tests/public.json").read_bytes())
    names = (name for name in recorded if re.fullmatch(r"[\w.]+", name))
    in_full = (re.sub(rf"^({'|'.join(BUILTINS)})\.", r"trainlab.recipes.\1.commands.", name) for name in names)
    return sorted(in_full, key=str.lower)


def module_of(name: str) -> str:
    return name if inspect.ismodule(find(name)) else module_of(name.rpartition(".")[0])


def top_level_page(names: list[str]) -> list[str]:
    parts = [
        "# The names under `tl`",
        "These are there after `import trainlab as tl`. Like all names of this reference, they "
        "[stay compatible](../docs/install.md#what-stays-compatible).",
    ]
    for name in names:
        parts += entry(name, name, level=1 + name.count("."))
    return parts


def package_page(package: str, names: list[str]) -> list[str]:
    """A section for each module, with its `names`."""
    parts = [f"# `{package}`"]
    if (recipe := package.removeprefix("trainlab.recipes.")) in BUILTINS:
        parts.append(
            f"The manual has [a page on this recipe](../docs/{recipe}.md), and says how to "
            "[replace the methods of its class](../docs/methods.md). The arguments of the `commands` and the fields "
            "of `Config` are also flags of the [command line](../docs/cli.md)."
        )
    modules = {module_of(name) for name in names}
    for module in sorted(modules, key=lambda module: (module.rpartition(".")[2] not in FIRST_MODULES, module)):
        parts += [f"## {as_prose(module.removeprefix(f'{package}.'))} {{#{module}}}", as_prose(find(module).__doc__)]
        for name in (name for name in names if module_of(name) == module):
            is_member = name.rpartition(".")[0] in names
            parts += entry(name, name.removeprefix(f"{module}."), level=4 if is_member else 3)
    return parts


def results_page() -> list[str]:
    """The classes that a user's code is handed, found through the annotations of the functions that hand them over."""
    places = {
        f"What `{name}` returns": (name, "return") for name in ("tl.progress", "tl.Run.previews", "tl.Run.replay")
    }
    for recipe, builtin in BUILTINS.items():
        method = f"trainlab.recipes.{recipe}.recipe.{builtin.class_name}.loss_terms"
        places[f"The `prediction` of the {recipe} recipe"] = (method, "prediction")
    parts = [
        "# Results and predictions",
        "The fields of these classes stay compatible. Their names and modules may not.",
    ]
    for title, (function, argument) in places.items():
        kind = get_type_hints(find(function))[argument]
        cls = (get_args(kind) or [kind])[0]  # of `list[X]` or `X | None`
        parts += [f"## {title}", *description_of(cls.__name__, cls)]
        for name, value in vars(cls).items():
            if name[0] != "_" and isinstance(value, property):
                parts += [f"### {as_prose(name)}", *description_of(name, value)]
    return parts


def reference() -> dict[str, str]:
    """The pages in order, by their path in the site."""
    packages: dict[str, list[str]] = {"tl": [], "trainlab.blocks": []}
    packages |= {f"trainlab.recipes.{recipe}": [] for recipe in BUILTINS}
    for name in public_names():
        packages.setdefault(re.match(r"tl|trainlab\.(recipes\.)?\w+", name)[0], []).append(name)
    pages = {"tl": top_level_page(packages.pop("tl"))}
    pages |= {package.rpartition(".")[2]: package_page(package, names) for package, names in packages.items()}
    pages["results"] = results_page()
    return {f"reference/{name}.md": "\n\n".join(parts) for name, parts in pages.items()}
