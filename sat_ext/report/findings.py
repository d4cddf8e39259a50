"""What the numbers say: the front, the model to choose, and the sentence that opens a report."""

from collections.abc import Sequence
from typing import Any, TypeVar

from sat_ext.report.runs import Result, require_comparable

Placed = TypeVar("Placed", bound=Any)


def front(points: Sequence[Placed]) -> list[Placed]:
    """Those that no other beats in both `quality` and `robustness`, from the most accurate down."""
    kept: list[Placed] = []
    for point in sorted(points, key=lambda point: (-point.quality, -point.robustness)):
        if not kept or point.robustness > kept[-1].robustness:
            kept.append(point)
    return kept


def baseline(results: Sequence[Result]) -> Result:
    """What a loss of accuracy is counted from: a sweep's start, or an undefended model."""
    parents = {result.entry.parent for result in results} - {None}

    def precedence(result: Result) -> tuple[bool, bool, bool, float]:
        entry = result.entry
        undefended = bool(entry.settings and entry.settings.defense == "none")
        return entry.baseline, undefended, entry.id in parents, result.quality or 0

    return max(results, key=precedence)


def allowed_loss(results: Sequence[Result]) -> float:
    return baseline(results).run.max_accuracy_loss


def most_robust(results: Sequence[Result], max_loss: float | None = None) -> Result | None:
    """The largest reliable `eps_uni` at most `max_loss` (a fraction) below the baseline."""
    require_comparable(results)
    loss = allowed_loss(results) if max_loss is None else max_loss
    # The slack keeps a model that is exactly at the limit, whatever the subtraction rounds to.
    floor = (baseline(results).quality or 0) - loss - 1e-9
    within = [result for result in results if result.ranked and (result.quality or 0) >= floor]
    return max(within, key=lambda result: (result.robustness, result.quality), default=None)


def finding(results: Sequence[Result]) -> str:
    """The outcome of one comparison, in a sentence."""
    require_comparable(results)
    first = results[0]
    if not first.entry.attack:
        top = max(results, key=lambda result: result.quality or 0)
        among = f", the most of {len(results)} models" if len(results) > 1 else ""
        return (
            f"“{top.label}” reaches {percent(top.quality)} {top.quality_name} on "
            f"{top.data_name}{among}; its robustness has not been measured."
        )
    if not first.entry.rate:
        sure = [result for result in results if result.attack.reliable] or results
        return _alone(max(sure, key=lambda result: result.attack.scores.success_rate))
    base, best = baseline(results), most_robust(results)
    if len(results) == 1 or best is None:
        return _alone(base)
    if best is base or not base.ranked:
        return choice(results)
    cost = ((base.quality or 0) - (best.quality or 0)) * 100
    price = f"a cost of {cost:.1f} points of" if cost >= 0.05 else "no cost in"
    gain = f"where “{base.label}” has 0"
    if base.robustness and best.robustness:
        times = best.robustness / base.robustness
        gain = f"{times:.1f} times the {base.robustness:.3g} for “{base.label}”"
    return (
        f"Fooling “{best.label}” took {best.entry.radius(words=True)}, {gain}, "
        f"at {price} {base.quality_name}."
    )


def choice(results: Sequence[Result]) -> str:
    """Which model `most_robust` names, and by what rule."""
    base, best = baseline(results), most_robust(results)
    points = allowed_loss(results) * 100
    limit = f"within {points:g} points of the {base.quality_name} of “{base.label}”"
    if best is None:
        return f"No model {limit} has a reliable radius."
    unranked = sum(not result.ranked for result in results)
    apart = f", leaving out {unranked} without a reliable radius" if unranked else ""
    return (
        f"The most robust model {limit} is “{best.label}”, with {percent(best.quality)} and "
        f"{best.entry.radius(words=True)}{apart}."
    )


def _alone(result: Result) -> str:
    attack, name = result.attack, f"“{result.label}”"
    rate, what = attack.scores.success_rate, result.attack.success_name
    if result.robustness == 0:
        return f"The {what} of {name} is {percent(rate)} with no perturbation at all."
    if result.entry.rate and result.robustness is None:
        sentence = (
            f"No perturbation that was found takes the {what} of {name} to "
            f"{result.entry.rate:.0%}: the most was {percent(rate)}"
        )
    else:
        sentence = (
            f"One perturbation of {attack.unit.format(attack.eps)} takes the {what} of {name} "
            f"from {percent(attack.clean.success_rate)} to {percent(rate)}, where random "
            f"noise of that size gives {percent(attack.noise_rate)}"
        )
    if result.entry.rounded_up:
        sentence += f"; ε_uni is {result.robustness:.3g}"
    # The first sentence of the first reason: the table has the rest.
    reason = attack.doubts.removeprefix("Unreliable: ").split(". ")[0].removesuffix(".")
    return f"{sentence}." if attack.reliable else f"{sentence}; this is unreliable: {reason}."


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def featured(results: Sequence[Result], count: int) -> list[Result]:
    """At most `count` to draw: the baseline, the choice, and others spread along the front."""
    chosen = [baseline(results), *filter(None, [most_robust(results)])]
    edge = [r for r in front([r for r in results if r.ranked]) if r not in chosen]
    room = count - len(set(chosen))
    if len(edge) > room:
        edge = [edge[(place + 1) * len(edge) // room - 1] for place in range(room)]
    picked = list(dict.fromkeys([*chosen, *edge, *results]))[:count]
    return sorted(picked, key=lambda result: (result is not chosen[0], result.robustness or 0))
