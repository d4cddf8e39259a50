"""Which radii to try. Each search calls `attempt` and leaves the results to its caller."""

import math
from collections.abc import Callable, Iterable

Attempt = Callable[[list[float]], list[bool]]
"""Whether the attack succeeds at each of these radii."""

_HALVINGS = 10
_GRID = 2**_HALVINGS
_CLOSE = 0.01
_MOST_PROBES = 24


def bisect(attempt: Attempt, span: float, depth: int = 1) -> None:
    """The paper's ten halvings of [0, span], `depth` of them at a time."""
    low, high = 0, _GRID
    while high - low > 1:
        points = range(low, high, max((high - low) >> depth, 1))[1:]
        results = attempt([span * point / _GRID for point in points])
        high = min([high, *(point for point, won in zip(points, results, strict=True) if won)])
        low = max([low, *(point for point in points if point < high)])
    if high == _GRID:
        attempt([span])


def crossing(rate_at: Callable[[float], float], goal: float, guess: float, span: float) -> None:
    """Close in, from a good guess, on the radius at which one perturbation's rate reaches `goal`.

    Each probe costs a pass over the test images, so it interpolates where halving would not.
    """
    rates = {guess: rate_at(guess)}
    for probes in range(_MOST_PROBES):
        high = min((radius for radius, rate in rates.items() if rate >= goal), default=math.inf)
        low = max((radius for radius in rates if radius < high), default=0)
        if low >= span or high <= span / _GRID / 4:
            return
        if low and high <= span:
            share = (goal - rates[low]) / (rates[high] - rates[low])
            if high <= low * (1 + _CLOSE) or (
                math.log(high / low) * (1 - share) < _CLOSE / 2 and high < 1.1 * low
            ):
                return
            # Halving now and then keeps a rate that jumps from holding one end for ever.
            share = 0.5 if probes % 3 == 2 else min(max(share + 0.05, 0.1), 0.9)
            radius = low * (high / low) ** share
        else:
            gap = abs(rates[low or high] - goal) / max(1 - goal, 0.02) / 3
            stride = min(gap + _CLOSE, 0.25) * 2**probes
            radius = min(low * math.exp(stride), span) if low else high * math.exp(-stride)
        rates[radius] = rate_at(radius)


def first_reaching(points: Iterable[tuple[float, float]], goal: float) -> float | None:
    """The radius at which the line through these (radius, rate) points first reaches `goal`."""
    before = None
    for radius, rate in sorted(points):
        if rate >= goal:
            low, low_rate = before or (radius, -1)
            return low + (radius - low) * (goal - low_rate) / (rate - low_rate)
        before = radius, rate
    return None
