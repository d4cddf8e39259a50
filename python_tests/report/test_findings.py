from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sat_ext.report import finding, load, most_robust
from sat_ext.report.findings import choice, featured, front


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_front_is_what_nothing_dominates(pairs):
    beaten = {a for a in pairs for b in pairs if a != b and b[0] >= a[0] and b[1] >= a[1]}
    found = front([SimpleNamespace(quality=q, robustness=r) for q, r in pairs])
    assert [(p.quality, p.robustness) for p in found] == sorted(set(pairs) - beaten, reverse=True)


@pytest.fixture
def results(run, entry):
    return load(
        run(
            "all",
            entry("lucky", 0.95, 12, ("shared", 64, 2)),
            entry("plain", 0.93, 10, ("none", None, 0)),
            entry("mild", 0.90, 30, ("shared", 64, 8)),
            entry("harsh", 0.80, 60, ("adversarial", 1, 8)),
            entry("masked", 0.93, 200, reliable=False),
            entry("unbeaten", 0.93, None),
        )
    )


@pytest.mark.parametrize(("loss", "name"), [(0, "lucky"), (0.03, "mild"), (0.13, "harsh")])
def test_the_loss_counts_from_the_undefended_model(results, loss, name):
    assert most_robust(results, loss).label == name


def test_the_finding_of_a_comparison(results):
    assert finding(results) == (
        "Fooling “mild” took 30 grey levels, 3.0 times the 10 for “plain”, "
        "at a cost of 3.0 points of accuracy."
    )
    assert "leaving out 2 without a reliable radius" in choice(results)


def test_a_few_of_many_include_the_baseline_and_the_choice(results):
    assert [result.label for result in featured(results, 3)] == ["plain", "mild", "harsh"]


@pytest.mark.parametrize(
    ("made", "words"),
    [
        ({}, "10 grey levels takes the error rate of “m” from 10.0% to 80.0%, where random noise"),
        ({"levels": None}, "No perturbation that was found takes the error rate of “m” to 75%"),
        ({"levels": 0}, "with no perturbation at all"),
        ({"levels": False}, "90.0% accuracy on pets; its robustness has not been measured"),
        ({"reliable": False}, "this is unreliable"),
        ({"accuracy": None, "rate": None}, "takes the fooling rate"),
        ({"targeted": True}, "takes the agreement with the target"),
    ],
)
def test_the_finding_of_one_model(run, entry, made, words):
    assert words in finding(load(run("one", entry("m", **made))))


def test_an_unreliable_baseline_is_compared_with_nothing(run, entry):
    plain = entry("plain", 0.93, 50, ("none", None, 0), reliable=False)
    assert finding(load(run("r", plain, entry("hard", 0.9, 30)))).endswith(
        "is “hard”, with 90.0% and 30 grey levels, leaving out 1 without a reliable radius."
    )


def test_an_unreliable_finding_gives_its_reason(run, entry):
    notes = ["No labels.", "Unreliable: it was cut short. Give it more."]
    found = finding(load(run("r", entry("m", reliable=False, notes=notes))))
    assert found.endswith("; this is unreliable: it was cut short.")


def test_models_are_compared_by_eps_uni_and_a_rate_goes_with_its_perturbation(run, entry):
    a, b = entry("a", 0.9, 2.5, eps=3 / 255), entry("b", 0.88, 7.5, eps=8 / 255)
    assert "took 7.5 grey levels, 3.0 times the 2.5" in finding(load(run("both", a, b)))
    alone = finding(load(run("one", a)))
    assert alone.startswith("One perturbation of 3 grey levels") and alone.endswith("ε_uni is 2.5.")
