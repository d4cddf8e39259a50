"""The saved results as Markdown tables."""


def markdown(results: dict) -> str:
    peaks = ", ".join(f"{rate:,.0f} in {dtype}" for dtype, rate in results["peak GFLOP/s"].items())
    lines = [f"{results['hardware']}; torch {results['torch']}. Measured peak GFLOP/s: {peaks}."]
    for section, rows in results["sections"].items():
        lines += ["", f"## {section}", "", *_table(_with_ratios(rows))]
    return "\n".join(lines) + "\n"


def _with_ratios(rows: list[dict]) -> list[dict]:
    ours = {row["work"]: row.get("ms") for row in rows if row["contender"] == "ours"}
    return [
        row | ({"time / ours": row["ms"] / ours[row["work"]]} if ours.get(row["work"]) else {})
        for row in rows
    ]


def _table(rows: list[dict]) -> list[str]:
    columns = sorted(dict.fromkeys(key for row in rows for key in row), key="path".__eq__)
    cells = [
        columns,
        ["---"] * len(columns),
        *([cell(row.get(c)) for c in columns] for row in rows),
    ]
    return [f"| {' | '.join(line)} |" for line in cells]


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"
    return "" if value is None else str(value)
