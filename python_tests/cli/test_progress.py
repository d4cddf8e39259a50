"""Progress is counted in work, so none of this needs a real clock."""

import copy
import io
import sys
from itertools import pairwise

import pytest

from sat_ext.cli import progress
from sat_ext.cli.progress import Display, Status
from sat_ext.data import fashion_sample
from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.runtime import meter
from sat_ext.training.loop import Progress

from ..toys import fashion


def test_the_estimate_covers_later_stages_and_follows_a_longer_attack():
    job, status = meter.Meter({"scoring": 100, "attacking": None, "analysing": 200}), Status()

    def after(now, work=0):
        job.done += work
        return status.line(now, job, "")

    assert after(3) == "scoring, 3 s so far"
    assert after(4, 10) == "scoring 10%, 4 s so far"
    assert after(8, 40) == "scoring 50%, 8 s so far, at least 25 s left"
    job.begin("attacking")
    job.expect(1000)
    assert after(58, 500) == "attacking 50%, 58 s so far, about 1 min 10 s left"
    job.expect(1000, more=True)
    assert after(58) == "attacking 25%, 58 s so far, about 2 min 50 s left"
    assert after(308, 2500) == "attacking 95%, 5 min 8 s so far, about 35 s left"


@pytest.fixture
def display(monkeypatch):
    """One whose time the test sets, and whose own thread never wakes."""
    monkeypatch.setattr(progress, "_TICK", 1e6)
    now = [0]

    def make():
        shown = Display(lambda: now[0])

        def at(seconds):
            now[0] = seconds
            shown.tick()

        return shown, at

    return make


def test_a_log_gets_lines_soon_and_then_twice_a_minute(display, capsys):
    shown, at = display()
    with shown:
        for second in range(1, 91):
            at(second)
    times = ("2 s", "6 s", "14 s", "30 s", "1 min 0 s", "1 min 30 s")
    assert capsys.readouterr().out == "".join(f"loading, {time} so far\n" for time in times)


def test_a_terminal_gets_a_bar(display, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, terminal)
    monkeypatch.setattr("rich._console", None)
    monkeypatch.setattr("os.environ", {"TERM": "xterm", "COLUMNS": "100"})
    shown, at = display()
    with shown:
        for number in meter.counted("reading", range(3), 4):
            at(number)
    assert "reading 75%, 2 s so far, about 1 s left" in terminal.getvalue()


def test_the_runs_that_were_made_tell_how_long_the_rest_will_take(display, capsys):
    shown, at = display()
    with shown:
        runs = shown.runs(["a", "b", "c", "d", "e"], finished=["a", "e"])
        next(runs), next(runs)
        at(100)
        next(runs)
        for step in (10, 40):
            shown.steps(Progress(step, 100, 1, 1, None))
            at(100 + step)
    assert capsys.readouterr().out.splitlines()[-1] == (
        "3/5 c: training 40%, 2 min 20 s so far, at least 1 min 0 s left; "
        "1 more to run, about 1 min 40 s"
    )


@pytest.mark.parametrize(
    "options",
    [{"budget": 2000}, {"budget": 2000, "eps": 0.1}, {"method": "spgd", "budget": 200}],
    ids=["search", "one radius", "halvings"],
)
def test_what_is_announced_is_about_what_is_done(device, monkeypatch, options):
    seen, spend = [], meter.spend

    def watched(work):
        spend(work)
        seen.append((jobs[0].stage, jobs[0].known, jobs[0].done, jobs[0].left))

    monkeypatch.setattr(meter, "spend", watched)
    model = copy.deepcopy(fashion()[0]).to(device)
    with meter.watching() as jobs:
        assess(model, fashion_sample(), Plan(test_images=200, **options))
    stages, known, done, left = zip(*seen, strict=True)
    assert list(dict.fromkeys(stages)) == ["scoring", "attacking", "analysing", "scoring noise"]
    first = known.index(True)
    assert done[first] < 0.15 * done[-1] and all(known[first:])
    assert done[first] + left[first] == pytest.approx(done[-1], rel=0.15)
    assert max(b - a for a, b in pairwise(done)) < 0.25 * done[-1] and not jobs


@pytest.mark.parametrize("eps", [None, 0.1])
def test_the_clean_test_images_are_scored_once(eps):
    model, data, passes = copy.deepcopy(fashion()[0]), fashion_sample(), []
    last = data.test[len(data.test) - 1][0]
    model.register_forward_pre_hook(lambda _, given: passes.append(given[0][-1].equal(last)))
    assess(model, data, Plan(eps, budget=200, analyses=False, fast=False))
    assert sum(passes) == 1
