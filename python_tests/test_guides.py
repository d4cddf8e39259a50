"""The code in the guides runs, and its attacks work."""

import re
from pathlib import Path

import pytest

from .toys import fashion


@pytest.mark.parametrize("page", ["migrating.md", "architecture.md"])
def test_the_guides_attack_fools_the_model(page):
    model, fit, test = fashion()
    names = {"model": model, "x": fit[0][:64], "y": fit[1][:64], "fit_data": fit, "test_data": test}
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "sat_ext" in block:  # The others are for libraries that we do not depend on.
            exec(block, names)
    assert names["scores"].accuracy < names["scores"].clean_accuracy - 0.1
