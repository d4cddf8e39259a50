"""The table, the targets and the plot, all from saved results."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

COLUMNS = {
    "ours": "ours",
    "ours_out": "ours, out=",
    "eager": "eager",
    "eager_out": "eager, out=",
    "compiled": "compiled",
    "copy": "copy",
}
CALL_ALLOWANCE_US = 5


def label(row: dict) -> str:
    sharedness = f" s={row['sharedness']}" if "heap" in row["op"] else ""
    return f"{'x'.join(map(str, row['shape']))}{sharedness} {row['dtype']} {row['layout']}"


def in_place(times: dict) -> float:
    return times.get("ours_out", times["ours"])


def share_of_copy(row: dict) -> float:
    times = row.get("device_us", row["us"])
    return times["copy"] / in_place(times)


def speedup(row: dict, *rivals: str) -> float | None:
    times = row["us"]
    if not all(rival in times for rival in rivals):
        return None
    return min(times[rival] for rival in rivals) / times["ours"]


def against_eager(row: dict) -> float:
    """Like against like: allocating calls, and calls that write into a buffer."""
    times = row["us"]
    pairs = [(times["eager"], times["ours"])]
    if "eager_out" in times:
        pairs.append((times["eager_out"], in_place(times)))
    return min((eager + CALL_ALLOWANCE_US) / ours for eager, ours in pairs)


@dataclass
class Target:
    name: str
    least: float
    covers: Callable[[dict], bool]
    ratio: Callable[[dict], float | None]


def targets(on_gpu: bool) -> list[Target]:
    def of(op, kind):
        return lambda row: row["op"] == op and row["kind"] == kind

    def streams(row):  # l2 needs two passes, and on a CPU the loss is bound by exp
        bound = ("l2",) if on_gpu else ("l2", "loss")
        return row["kind"] == "large" and not row["op"].startswith(bound)

    def over(*rivals):
        return lambda row: speedup(row, *rivals)

    step, cifar, loss = (
        of("heap_step_", "large"),
        of("heap_step_", "cifar"),
        of("loss_with_grad", "large"),
    )
    return [
        Target("Large shapes: share of copy bandwidth", 0.85, streams, share_of_copy),
        Target("Large step: over compiled", 1, step, over("compiled")),
        *([] if on_gpu else [Target("Large step: over eager", 3, step, over("eager"))]),
        Target(
            "Large l2 step: over eager and compiled",
            2,
            of("l2_heap_step_", "large"),
            over("eager", "eager_out", "compiled"),
        ),
        Target("Segmentation loss: over compiled", 5 if on_gpu else 2, loss, over("compiled")),
        Target(
            "CIFAR step: over eager and compiled",
            3 if on_gpu else 2,
            cifar,
            over("eager", "compiled"),
        ),
        Target("Every case: over eager plus 5 µs", 1, lambda row: True, against_eager),
    ]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def target_table(results: dict) -> str:
    lines = []
    for target in targets(results["device"] == "cuda"):
        covered = [(target.ratio(row), row) for row in results["rows"] if target.covers(row)]
        scored = sorted((pair for pair in covered if pair[0] is not None), key=lambda p: p[0])
        if scored:
            (worst, row), (best, _) = scored[0], scored[-1]
            met = f"{sum(ratio >= target.least for ratio, _ in scored)} of {len(scored)}"
            measured = f"{worst:.2f} to {best:.2f}"
            lines.append(
                [target.name, str(target.least), met, measured, f"`{row['op']}` {label(row)}"]
            )
    return markdown(["Ratio", "Target", "Met in", "Measured", "Worst case"], lines)


def time_table(rows: list[dict], clock: str) -> str:
    names = [name for name in COLUMNS if any(name in row[clock] for row in rows)]
    lines = [
        [label(row)]
        + [f"{row[clock][name]:,.1f}" if name in row[clock] else "" for name in names]
        + [f"{row['bytes'] / in_place(row[clock]) / 1e3:.0f}", f"{share_of_copy(row):.0%}"]
        for row in rows
    ]
    return markdown(["Case", *map(COLUMNS.get, names), "ours, GB/s", "of copy"], lines)


def by_op(results: dict) -> dict[str, list[dict]]:
    groups = {}
    for row in results["rows"]:
        groups.setdefault(row["op"], []).append(row)
    return groups


def write_table(results: dict, path: Path) -> None:
    parts = [
        f"# Kernel times on {results['hardware']}\n",
        f"torch {results['torch']}, {len(results['rows'])} of {results['planned']} cases. "
        "Times are in µs, as called from Python. docs/performance.md gives the method.\n",
        target_table(results),
    ]
    for op, rows in by_op(results).items():
        parts += [f"## {op}\n", time_table(rows, "us")]
        if results["device"] == "cuda":
            parts += ["Replayed in a CUDA graph:\n", time_table(rows, "device_us")]
    path.write_text("\n".join(parts), encoding="utf-8")


def write_plot(results: dict, path: Path) -> None:
    groups = by_op(results)
    figure = Figure(figsize=(10, 1.5 + 0.75 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for lane, name in enumerate(("eager", "eager_out", "compiled", "copy")):
        points = []
        for y, rows in enumerate(groups.values()):
            for times in (row["us"] for row in rows if name in row["us"]):
                ours = times["ours"] if name == "eager" else in_place(times)
                points.append((times[name] / ours, y + 0.18 * (lane - 1.5)))
        if points:
            axes.scatter(*zip(*points, strict=True), s=14, alpha=0.7, label=COLUMNS[name])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set(xlabel="Their time over ours; a dot for each case", title=results["hardware"])
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)
