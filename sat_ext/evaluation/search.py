"""Which radii to try. Each search calls `attempt` and leaves the results to its caller."""

from collections.abc import Callable

Attempt = Callable[[list[float]], list[bool]]
"""Whether the attack succeeds at each of these radii."""

_HALVINGS = 10
_GRID = 2**_HALVINGS
_PERSISTENT_GRID = 2**9
_MOST_ATTEMPTS = 24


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


def persistent(attempt: Attempt, span: float) -> None:
    """Halve on a logarithmic scale to within 1.4%, then doubt the failures.

    A failure may have been bad luck, and later runs start from better perturbations. So a new
    radius just below the best is always tried, and if that succeeds the search goes on from there.
    """
    results: dict[int, bool] = {0: False}

    def succeeds(point: int) -> bool:
        radius = span / _GRID ** (1 - point / _PERSISTENT_GRID)
        results[point] = attempt([radius])[0]
        return results[point]

    high = _PERSISTENT_GRID
    while len(results) <= _MOST_ATTEMPTS:
        low = max(point for point in results if point < high)
        if high - low > 1:
            point = (low + high) // 2
            high = point if succeeds(point) else high
        elif high not in results:
            if not succeeds(high):
                return
        else:
            point = next((point for point in range(high - 1, 0, -1) if point not in results), 0)
            if point == 0 or not succeeds(point):
                return
            high = point
