"""The pages that scripts/build_docs.py hands to Quarto, which CI does not have."""

import base64
import json
import os
import re
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
import yaml
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

ROOT = Path(__file__).parents[1]


def script(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        return import_module(name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    script("build_docs").write_sources(folder := tmp_path_factory.mktemp("site"))
    return folder


def without_code_blocks(page):
    return re.sub(r"^(```+)(?!\{=html).*?^\1$|^```+\{=html\}$(.*?)^```+$", r"\2", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    text = without_code_blocks(page)
    headings = re.findall(r"^#+ (.*)", text, flags=re.MULTILINE)
    return {*re.findall(r"\{#(\S+)\}", text), *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings)}


def pages_of(contents):
    for item in contents:
        if isinstance(item, str):
            yield item
        else:
            yield from pages_of(item["contents"] if "section" in item else [item["href"]])


def test_the_sidebar_holds_every_notebook_and_page_once(site):
    listed = list(pages_of(yaml.safe_load((site / "_quarto.yml").read_text())["website"]["sidebar"]["contents"]))
    sources = [*script("outputs").notebooks(), *ROOT.glob("docs/*.md")]
    wanted = [str(file.relative_to(ROOT).with_suffix(".md")) for file in sources]
    wanted += ["index.md", *(f"reference/{page.name}" for page in site.glob("reference/*.md"))]
    assert sorted(listed) == sorted(wanted) and all((site / page).is_file() for page in listed)


def test_each_public_name_has_an_entry(site):
    recorded = json.loads((ROOT / "tests/public.json").read_text())
    anchors = {anchor for page in site.glob("reference/*.md") for anchor in anchors_of(page)}
    anchors |= {anchor.removeprefix("trainlab.recipes.").replace(".commands.", ".") for anchor in anchors}
    results = (site / "reference/results.md").read_text()
    for name in recorded:
        if field := re.search(r"(?:\(\)|'s prediction)\.(\w+)", name):
            assert re.search(rf"\b{field[1]}: ", results), name
        elif " " not in name:  # the others are verbs and presets
            assert name in anchors


def test_an_entry_explains_the_arguments_and_leads_to_the_definition(site):
    entry = (site / "reference/tl.md").read_text().partition("{#tl.fit}")[2].partition("\n## ")[0]
    assert "valid=None, *, out, steps=None" in entry and "| `lr: float = 0.001` | the learning rate |" in entry
    page, cell = re.search(r"\]\(\.\./(\S+)#(\S+)\)", entry).groups()
    assert "\ndef fit(" in (site / page).read_text().partition(f"{{#{cell}}}")[2].partition("\n:::")[0]


def test_links_and_anchors_lead_somewhere(site):
    links = {
        (page, target, anchor)
        for page in site.rglob("*.md")
        for target, anchor in re.findall(
            r'(?:\]\(|href="|src=")([\w./-]*)(?:#([\w.-]+))?[)"]', without_code_blocks(page)
        )
    }
    anchors = {page: anchors_of(page) for page in site.rglob("*.md")}
    assert (site / "index.md", "LICENSE.md", "") in links
    for page, target, anchor in links:
        file = Path(os.path.normpath(page.parent / target)) if target else page
        assert file.is_file() and (not anchor or anchor in anchors[file]), (page, target, anchor)


def test_links_are_turned_to_pages_but_not_in_code(tmp_path):
    build, linked = script("build_docs"), []
    text = '# T\n[a](../nbs/lab/) <a href="../nbs/01_builtin.ipynb#x">b</a> [c](../Makefile) `layers[0](x)`'
    build.write_page(tmp_path, Path("docs/new.md"), text, linked)
    wanted = '[a](../nbs/lab/00_charts.md) <a href="../nbs/01_builtin.md#x">b</a> [c](../Makefile.md) `layers[0](x)`'
    assert wanted in (tmp_path / "docs/new.md").read_text() and linked[-1] == ROOT / "Makefile"
    with pytest.raises(FileNotFoundError, match="docs/new.md links to gone.md"):
        build.write_page(tmp_path, Path("docs/new.md"), "# T\n[a](gone.md)", linked)


def test_outputs_are_shown_as_jupyter_shows_them(tmp_path):
    png = base64.b64encode(b"picture").decode()
    outputs = [
        new_output("display_data", {"text/html": "<b>run</b>", "image/png": png, "text/plain": "hidden"}),
        new_output("display_data", {"image/png": png, "text/plain": "hidden"}, metadata={"image/png": {"width": 90}}),
        new_output("stream", text="\x1b[1m<b>```\x1b[0m\n"),
        new_output("display_data", {"text/html": "", "text/plain": ""}),
    ]
    cells = [new_markdown_cell("# T"), new_code_cell("#| hide\nshow()", outputs=outputs, id="a")]
    nbformat.write(new_notebook(cells=cells), tmp_path / "one.ipynb")
    page = script("site_notebooks").as_page(tmp_path / "one.ipynb", tmp_path / "one.md")
    code, html, picture, text = page.split("::: output")
    assert "```python\nshow()\n```" in code and "```{=html}\n<b>run</b>\n```" in html and "hidden" not in page
    assert 'src="one-a-1.png"' in picture and 'width="90"' in picture and "````text\n<b>```\n````" in text
    assert [file.read_bytes() for file in tmp_path.glob("*.png")] == [b"picture"]
