"""A sweep's results as the Markdown table of docs/results.md, with the paper's figures beside them.

python benchmarks/tables.py runs/cifar10
"""

import argparse
from collections import defaultdict

from sat_ext.report import load
from sat_ext.report.paper import paper_points


def training(result):
    settings = result.entry.settings
    if result.entry.baseline:
        return "undefended"
    heaps = settings.defense in ("shared", "adversarial")
    words = [f"s {settings.sharedness}" if heaps else settings.defense]
    words += [f"σ {settings.sigma:g}", f"ε {settings.eps * result.entry.training_unit.factor:g}"]
    if settings.defense == "fixed-pool":
        words.append(f"round {len(result.entry.history) // settings.pool_epochs}")
    return ", ".join(words + [f"seed {settings.seed}"] * (settings.seed > 0))


def published(result):
    settings, cell = result.entry.settings, None
    if result.entry.baseline:
        cell = (0, 0, 0)
    elif settings.defense in ("shared", "adversarial"):
        cell = (settings.sigma, settings.sharedness, round(settings.eps * 255, 3))
    points = [point for point in paper_points(result) if point[:3] == cell]
    return "".join(f"{point.quality:.2%}, {point.robustness:.1f}" for point in points)


def radius(result):
    if result.robustness is None:
        return f"none ({result.attack.scores.success_rate:.0%} at most)"
    return f"{result.robustness:.1f}" + " (unreliable)" * (not result.attack.reliable)


def table(folder):
    rows = defaultdict(dict)
    for result in load(folder):
        attack = {"spgd": "S-PGD", "portfolio": "Default"}.get(
            result.attack.name, result.attack.name
        )
        rows[result.label] |= {
            "Training": training(result),
            "Mean IoU" if result.run.data.dense else "Accuracy": f"{result.quality:.2%}",
            attack + ", fixed scene" * result.attack.targeted: radius(result),
        }
        if paper := published(result):
            rows[result.label]["The paper"] = paper
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    columns.sort(key=lambda column: column == "The paper")
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows.values())]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="a sweep's")
    print(table(parser.parse_args().folder))
