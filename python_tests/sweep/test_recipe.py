"""A recipe is checked whole, and its combinations become distinct runs."""

import tomllib

import pytest
import torch

from sat_ext.attacks.spgd import Spgd
from sat_ext.data import Splits, TensorSplit
from sat_ext.sweep import parse_recipe, read_recipe
from sat_ext.sweep.cells import distinct_cells

TOP = 'data = "d"\nmodel = "m"\n'
GRID = '\n[grid]\neps = "8/255"\n'


def parsed(text):
    return parse_recipe(tomllib.loads(TOP + text))


def cells(text):
    split = TensorSplit(torch.zeros(1, 1, 8, 8, dtype=torch.uint8), torch.zeros(1).long())
    return distinct_cells(parsed(text).grid, Splits("d", split, split, ("a", "b")))


def test_combinations_that_mean_one_run_count_once():
    found = cells("""
        [grid]
        defense = ["none", "adversarial", "shared", "free"]
        sharedness = [1, 8]
        sigma = [0, 0.5]
        eps = ["4/255", 0.2]
        [train]
        epochs = 3
    """)
    hardened = ("adversarial", "shared-s8", "free")
    assert set(found) == {"none", *(f"{h}-sigma0.5-eps{e}" for h in hardened for e in (4, 51))}
    one = found["shared-s8-sigma0.5-eps4"]
    assert (one.eps, one.sharedness, one.epochs, one.fine_tune) == (4 / 255, 8, 3, True)


def test_a_name_has_the_norm_and_only_the_settings_that_the_defense_reads():
    found = cells("""
        [grid]
        defense = ["none", "trades", "alternating"]
        beta = [0, 3]
        [train]
        norm = "l2"
        eps = 1.5
    """)
    assert set(found) == {"none", "trades-l2-s1-eps1.5-beta3", "alternating-l2-sigma1-eps1.5"}


def test_several_grids_over_any_setting():
    found = cells("""
        [[grid]]
        schedule = "step"
        milestones = [[2, 4], [3]]
        [[grid]]
        defense = "none"
        schedule = "step"
        milestones = [5, 6]
        seed = [0, 1]
    """)
    assert [(s.milestones, s.seed) for s in found.values()] == [
        *(((2, 4), 0), ((3,), 0), ((5, 6), 0), ((5, 6), 1))
    ]


def test_attacks():
    attacks = parsed(f"""{GRID}
        [[attack]]
        method = ["spgd", "portfolio"]
        budget = 50
        [[attack]]
        method = "spgd"
        target = 3
        options = {{ steps = 20, cap = false, beta = 2 }}
    """).attacks
    assert [attack.folder for attack in attacks] == ["spgd", "portfolio", "spgd-targeted"]
    assert attacks[1].method.budget == 50
    assert attacks[2].method == Spgd(steps=20, cap=None, beta=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[grid]\nsharednes = 8",
            r"\[grid\]: unknown key 'sharednes'; the nearest is 'sharedness'",
        ),
        (f"[atack]{GRID}", "the nearest is 'attack'"),
        (f"epochs = 3{GRID}", r"put it in \[train\] or \[grid\]"),
        (f"{GRID}[attack]\nmethod = 'pgd'", "method must be 'portfolio', 'spgd', .* not 'pgd'"),
        (f"{GRID}[attack]\nmethod = 'spgd'\noptions.gama = 1", "the nearest is 'gamma'"),
        (f"{GRID}[attack]\nmethod = 'spgd'\noptions.steps = 0", "steps must be .* at least 1"),
        (f"{GRID}[attack]\nrate = 75", "rate must be less than or equal to 1"),
        (f"{GRID}[attack]\nbudget = true", "budget must be a valid integer"),
        (f"{GRID}[attack]\nname = '../up'", "is for a folder"),
        (f"{GRID}[[attack]]\n[[attack]]\nrate = 0.5", "two attacks are called portfolio"),
        (f"{GRID}[train]\nlr = [0.1, 0.2]", r"belongs in \[grid\]"),
        (f"{GRID}[pretrain]\nepochs = 0", r"\[pretrain\]: epochs must be"),
        ("[grid]\neps = ['2/255', 14]", "such as 8/255"),
        ("[grid]\neps = '14'", "write 14/255"),
        ("[grid]\nsigma = []", "sigma has no values"),
        ("[grid]\nsharedness = [8, 256]", "more than a batch of 128"),
        ("grid = [1]", "expected a table"),
        (f"max_accuracy_loss = 3.5{GRID}", '"3.5%"'),
        (f"size = ['a']{GRID}", "size must be a valid integer"),
        (f"format_version = 2{GRID}", "format version 2"),
        ("", "grid is missing"),
        (f"[grid]\nseed = {[1] * 1000}\nsteps = {[1] * 1000}", "over the limit of 10,000"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        cells(text)


def test_models_are_attacked_in_the_norms_that_they_are_trained_in():
    recipe = parsed("norm = 'l2'\n[grid]\neps = 3")
    assert (recipe.grid[0][0].norm, recipe.grid[0][0].eps) == ("l2", 3)
    assert [attack.folder for attack in recipe.attacks] == ["portfolio-l2"]
    for both in ("[grid]\neps = 0.5\nnorm", f"{GRID}[attack]\nnorm"):
        assert [a.norm for a in parsed(f"{both} = ['linf', 'l2']").attacks] == ["linf", "l2"]


def test_a_recipe_takes_the_data_options():
    inputs = parsed(f"pixel_range = [0, 4095]\nlabel_column = 'kind'\nsize = 8{GRID}").inputs
    assert (inputs["pixel_range"], inputs["label_column"]) == ((0, 4095), "kind")
    assert inputs["size"] == (8, 8)


def test_a_file_from_windows_and_overrides(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(f'{TOP}max_accuracy_loss = "3.5%"{GRID}', "utf-8-sig", newline="\r\n")
    recipe = read_recipe(path, data="mine", model=None)
    assert (recipe.inputs, recipe.max_accuracy_loss) == ({"data": "mine", "model": "m"}, 0.035)
    path.write_text("data = ")
    with pytest.raises(ValueError, match=r"recipe\.toml: Invalid value"):
        read_recipe(path)
