"""The examples in the manual and in docstrings run, and the manual's links lead somewhere."""

import doctest
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text_of(p))], ids=name_of)
def test_examples_in_the_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text_of(page)):
        lines_before = text_of(page).count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, link


@pytest.mark.parametrize("package", ["basalt_sim", "basalt_npu"])
def test_examples_in_docstrings_run(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    # Only those with examples, since the torchair converter cannot be imported here.
    specs = map(importlib.util.find_spec, [package, *(module.name for module in found)])
    names = [spec.name for spec in specs if ">>>" in (spec.loader.get_source(spec.name) or "")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


API = dict(re.findall(r"^## `(.*?)`\n(.*?)(?=^## )", text_of(ROOT / "docs/api.md"), re.S | re.M))


@pytest.mark.parametrize("name", API)
def test_the_api_page_lists_the_public_names_and_each_has_a_docstring(name):
    module = importlib.import_module(name)
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", API[name], re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(module.__all__)
    for value in (getattr(module, each) for each in module.__all__):
        methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
        for each in (value, *(method for key, method in methods if not key.startswith("_"))):
            assert inspect.getdoc(each) or not each.__module__.startswith("basalt"), each
