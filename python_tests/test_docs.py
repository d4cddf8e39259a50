"""The manual's code runs, its links lead somewhere, and its tables are those of the results."""

import copy
import json
import re
import runpy
from pathlib import Path

import pytest
import torch

from .toys import fashion

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run(*code):
    """The names that some of a page's Python blocks leave behind."""
    model, fit, test = fashion()
    model = copy.deepcopy(model)
    names = {"model": model, "x": fit[0][:64], "y": fit[1][:64], "fit_data": fit, "test_data": test}
    for block in code:
        exec(block, names)
    return names


def assert_fooled_far_more_than_by_noise(names):
    model, (x, y), uap = names["model"].eval(), names["test_data"], names["uap"]
    noise = uap.eps * torch.randn_like(uap.delta).sign()
    attacked, control = (
        (model((x + delta).clamp(0, 1)).argmax(1) != y).float().mean()
        for delta in (uap.delta, noise)
    )
    assert attacked > control + 0.1
    if names["scores"].accuracy is not None:
        assert names["scores"].error_rate == pytest.approx(attacked.item())


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(*blocks("README.md"))
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
    assert_fooled_far_more_than_by_noise(names)


def test_the_api_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, *rest = blocks("docs/api.md")
    assert_fooled_far_more_than_by_noise(run(first))
    names = run("import sat_ext", *rest)
    assert 2.9 < names["uap"].delta.norm() <= 3.0001 and names["result"].eps < 4


# The other blocks of the first page are for libraries that we do not depend on.
@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page}-{number}")
        for page in ("docs/migrating.md", "docs/architecture.md")
        for number, block in enumerate(blocks(page))
        if "sat_ext.evaluate" in block
    ],
)
def test_a_guides_attack_fools_the_model(block):
    assert_fooled_far_more_than_by_noise(run(block))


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


def test_the_table_of_masked_gradients_shows_what_was_measured():
    table = runpy.run_path(str(ROOT / "benchmarks/masking.py"))["table"]
    runs = json.loads((ROOT / "benchmarks/results/masking.json").read_text())["runs"]
    assert table(runs) in (ROOT / "docs/results.md").read_text("utf-8")
