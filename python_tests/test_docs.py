"""The manual's code runs, its links lead somewhere, and its tables are those of the results."""

import copy
import re
import runpy
from pathlib import Path

import pytest

from .toys import fashion

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def run(page, containing=""):
    """The names that a page's Python blocks leave behind."""
    model, fit, test = fashion()
    model = copy.deepcopy(model)
    names = {"model": model, "x": fit[0][:64], "y": fit[1][:64], "fit_data": fit, "test_data": test}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        if containing in block:
            exec(block, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(page)
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
    assert names["scores"].error_rate > 1 - names["scores"].clean_accuracy


@pytest.mark.parametrize("page", ["docs/migrating.md", "docs/architecture.md"])
def test_the_guides_attack_fools_the_model(page):
    names = run(page, "sat_ext")  # The other blocks are for libraries that we do not depend on.
    assert names["scores"].accuracy < names["scores"].clean_accuracy - 0.1


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    path = ROOT / page
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("sweep", ["cifar10-small", "fast-small", "camvid-small"])
def test_a_table_shows_what_was_measured(sweep):
    table = runpy.run_path(str(ROOT / "benchmarks/tables.py"))["table"]
    page = (ROOT / "docs/results.md").read_text("utf-8")
    assert table(ROOT / "benchmarks/results" / f"{sweep}.json") in page
