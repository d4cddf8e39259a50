"""The figures with axes. Each raises `NothingToDraw` if no result has what it shows."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sat_ext.report.findings import baseline, front, most_robust
from sat_ext.report.paper import Point, paper_points
from sat_ext.report.runs import Result, require_comparable
from sat_ext.report.style import INK, MUTED, having, shortened, styled

MOST_MODELS = 6
"""More than this are too many to name in one figure."""
_WIDTH, _HEIGHT = 5.4, 3.5
_NAMED_CLASSES = 24
# Not the colours that stand for single models.
_FAMILIES = (
    *(("#1d2330", "X"), ("#7b3fa0", "s"), ("#d9a400", "^"), ("#c2185b", "D")),
    *(("#5fa8d3", "o"), ("#7a5230", "v"), ("#7f9a1e", "P")),
)
_Key = list[tuple[Any, str]]


@styled
def pareto_front(results: Sequence[Result]) -> Figure:
    """Universal robustness against clean accuracy, with the paper's points on its data sets."""
    require_comparable(results)
    placed = having(results, "a reliable radius and an accuracy", lambda result: result.ranked)
    ranked = [result for result, _, _ in placed]
    figure, axes = _chart()
    key: _Key = []
    if len(results) <= MOST_MODELS:
        axes.plot(*_places(front(ranked)), color="#b9bfcb", lw=1.2)
        for result, _, shade in placed:
            key.append((axes.plot(*_places([result]), "o", color=shade, ms=8)[0], result.label))
            _draw_intervals(axes, [result], shade)
    else:
        families = defaultdict(list)
        for result in ranked:
            families[_family(result, result is baseline(results))].append(result)
        for (name, family), (shade, marker) in zip(families.items(), cycle(_FAMILIES)):
            axes.plot(*_places(front(family)), color=shade, lw=1.6)
            key.append((axes.plot(*_places(family), marker, color=shade, ms=5.5)[0], name))
            _draw_intervals(axes, family, shade)
    if len(ranked) > 1 and (best := most_robust(results)):
        ring = axes.plot(*_places([best]), "o", ms=14, mfc="none", mec=INK)[0]
        key.append((ring, "the choice"))
    key += _draw_paper(axes, paper_points(results[0]))
    axes.margins(0.1)
    axes.set_ylim(0, max(1.1 * axes.dataLim.ymax, 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(_percent)
    axes.set(
        xlabel=f"clean {results[0].quality_name}", ylabel=f"ε_uni, {ranked[0].attack.unit.words}"
    )
    return _with_key(figure, key)


def _places(points: Sequence[Any]) -> tuple[list[float], list[float]]:
    return [point.quality for point in points], [point.robustness for point in points]


def _draw_intervals(axes: Axes, results: Sequence[Result], shade: str) -> None:
    """An interval that is open above is drawn up to its point."""
    for result in results:
        if result.entry.eps_uni_interval:
            low, high = result.entry.eps_uni_interval
            ends = np.array([low or 0, high or result.entry.eps_uni]) * result.attack.unit.factor
            axes.vlines([result.quality or 0], *ends, color=shade, lw=1.2, alpha=0.7)


def _family(result: Result, is_baseline: bool) -> str:
    settings = result.entry.settings
    if settings and settings.defense in ("shared", "adversarial"):
        return f"s = {settings.sharedness}"
    if is_baseline:
        return result.label
    return (
        {"none": "undefended"}.get(settings.defense, settings.defense)
        if settings
        else "training unknown"
    )


def _draw_paper(axes: Axes, points: list[Point]) -> _Key:
    key = []
    for sharedness, marker in zip(sorted({p.sharedness for p in points}), "Xs^D", strict=False):
        family = [point for point in points if point.sharedness == sharedness]
        faint: dict[str, Any] = {"color": "#9aa1b0", "zorder": 1}
        axes.plot(*_places(front(family)), lw=0.7, **faint)
        dots = axes.plot(*_places(family), marker, ms=4 if sharedness else 7, mfc="none", **faint)
        key.append((dots[0], f"paper, {f's = {sharedness}' if sharedness else 'undefended'}"))
    return key


@styled
def error_against_radius(results: Sequence[Result]) -> Figure:
    """The attack's success at each radius tried, with its 95% interval and the noise control."""
    require_comparable(results)
    figure, axes = _chart()
    key: _Key = []
    for result, attack, shade in having(results, "an attack", lambda result: result.entry.attack):
        curve = [
            (p.eps * attack.unit.factor, p.rate, p.noise_rate, *p.interval) for p in attack.curve
        ]
        if result.entry.rate:
            clean = attack.clean
            curve.insert(0, (0, clean.success_rate, clean.success_rate, *clean.interval))
        radii, rates, noise, low, high = zip(*curve, strict=True)
        if len(curve) > 1:
            axes.fill_between(radii, low, high, color=shade, alpha=0.15, lw=0)
        else:
            axes.vlines(radii, low, high, color=shade)
        axes.plot(radii, noise, "x:", color=shade, lw=1.1, ms=3 if len(curve) > 1 else 6)
        key.append((axes.plot(radii, rates, "o-", color=shade)[0], result.marked))
    key.append((Line2D([], [], color=MUTED, ls=":", marker="x"), "random noise"))
    if goal := results[0].entry.rate:
        key.append((axes.axhline(goal, color=INK, lw=0.7, ls="--"), f"{goal:.0%}"))
    axes.set_xlim(left=0)
    axes.set_xlabel(f"radius, {attack.unit.words}")
    _share_axis(axes, results[0].attack.success_name)
    return _with_key(figure, key)


@styled
def risk_ladder(results: Sequence[Result]) -> Figure:
    """The attack's success as ever more images must share one perturbation."""
    require_comparable(results)
    ladders = having(results, "a risk ladder", lambda result: result.entry.ladder)
    sizes = {rung.sharedness for _, ladder, _ in ladders for rung in ladder.rungs}
    rungs = [*sorted(filter(None, sizes)), None]
    figure, axes = _chart()
    key: _Key = []
    for result, ladder, shade in ladders:
        places = [rungs.index(rung.sharedness) for rung in ladder.rungs]
        line = axes.plot(places, [rung.rate for rung in ladder.rungs], "o-", color=shade)[0]
        key.append((line, f"{result.marked} at {result.attack.unit.number(ladder.eps)}"))
    axes.set_xticks(range(len(rungs)), [str(size or "all") for size in rungs])
    axes.set_xlabel("images that share a perturbation")
    _share_axis(axes, results[0].attack.success_name)
    return _with_key(figure, key)


@styled
def predicted_classes(results: Sequence[Result]) -> Figure:
    """How often each class is predicted under attack, and on clean images."""
    require_comparable(results)
    attacked = having(results, "an attack", lambda result: result.entry.attack)
    count = len(attacked[0][1].scores.predicted)
    named = count <= _NAMED_CLASSES
    height = max(_HEIGHT, 1.2 + 0.85 * len(attacked))
    figure = Figure((_WIDTH, height + 0.4), layout="constrained")
    rows = figure.subplots(len(attacked), sharex=True, sharey=True, squeeze=False)[:, 0]
    key: _Key = []
    for axes, (result, attack, shade) in zip(rows, attacked, strict=True):
        found, clean = np.array(attack.scores.predicted), np.array(attack.clean.predicted)
        found, clean = found / found.sum(), clean / clean.sum()
        if named:
            axes.bar(range(count), found, 0.7, color=shade)
        else:  # Bars would be thinner than a pixel.
            axes.vlines(range(count), 0, found, color=shade, lw=1.8)
        outline: dict[str, Any] = {"color": INK} if named else {"color": "#9aa1b0", "zorder": 1}
        steps = axes.stairs(clean, np.arange(count + 1) - 0.5, lw=0.7, baseline=None, **outline)
        key = [(steps, "on clean images")]
        top = int(found.argmax())
        axes.set_title(
            f"{shortened(result.marked, 26)}: {found[top]:.0%} "
            f"“{shortened(result.class_name(top), 18)}”, {attack.scores.entropy:.1f} bits"
        )
        axes.grid(False, axis="x")
        axes.yaxis.set_major_locator(MaxNLocator(2 if len(attacked) > 1 else 5, steps=[1, 2, 5]))
        axes.yaxis.set_major_formatter(_percent)
    rows[0].set_ylim(bottom=0)
    if named:
        names = [shortened(results[0].class_name(index), 14) for index in range(count)]
        rows[-1].set_xticks(range(count), names, rotation=40, ha="right", rotation_mode="anchor")
    else:
        rows[-1].set_xlabel("class index")
    figure.legend(*zip(*key, strict=True), loc="outside lower center")
    return figure


@styled
def training_curves(results: Sequence[Result]) -> Figure:
    """The training loss, and the clean score on part of the test split, after each epoch."""
    trained = having(results, "a training history", lambda result: result.entry.history)
    figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
    left, right = figure.subplots(1, 2)
    dense = all(result.run.data.dense for result in results)
    key: _Key = []
    for result, history, shade in trained:
        for axes, name in ((left, "loss"), (right, "mean_iou" if dense else "accuracy")):
            points = np.array([(epoch.epoch, getattr(epoch, name)) for epoch in history], float)
            line = axes.plot(*points.T, "o-" if len(history) <= 20 else "-", color=shade)[0]
        key.append((line, result.label))
    left.set_title("training loss")
    right.set_title(f"clean {'mean IoU' if dense else 'accuracy'}")
    right.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    right.yaxis.set_major_formatter(_percent)
    for axes in (left, right):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return _with_key(figure, key)


def _percent(share: float, _: float) -> str:
    return f"{share * 100:g}%"


def _chart() -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, _HEIGHT), layout="constrained")
    return figure, figure.subplots()


def _share_axis(axes: Axes, name: str) -> None:
    axes.set(ylim=(0, 1.03), ylabel=name)
    axes.yaxis.set_major_formatter(_percent)


def _with_key(figure: Figure, key: _Key) -> Figure:
    """Below the axes, where it hides no point. The figure grows by as much."""
    handles, labels = [handle for handle, _ in key], [shortened(name, 64) for _, name in key]
    columns = max(min(76 // (max(map(len, labels)) + 6), len(key), 4), 1)
    figure.set_figheight(_HEIGHT + 0.2 * -(-len(key) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, labelspacing=0.7)
    return figure
