"""What the commands print about a model's entry in `results.json`."""

from collections.abc import Mapping, Sequence
from typing import Any

from sat_ext.cli.progress import say
from sat_ext.results import success_name

Entry = Mapping[str, Any]


def say_details(entry: Entry) -> None:
    attack = entry["attack"]
    scores, (low, high) = attack["scores"], attack["scores"]["interval"]
    rows = {}
    if entry["accuracy"] is not None:
        iou = f", mean IoU {entry['mean_iou']:.2%}" if "mean_iou" in entry else ""
        rows["clean accuracy"] = f"{entry['accuracy']:.2%}{iou}"
    if "rate" in entry:
        rows[f"eps_uni at {entry['rate']:.0%}"] = _eps_uni(entry, " grey levels")
    rows["perturbation"] = f"{_levels(attack['eps'])} grey levels, by {attack['method']}"
    rows[success_name(attack)] = (
        f"{scores['success_rate']:.1%} (95% interval {low:.1%} to {high:.1%}) "
        f"on {scores['images']:,} held-out images"
    )
    rows["  under random noise"] = f"{attack['noise_rate']:.1%}"
    rows.setdefault("fooling rate", f"{scores['fooling_rate']:.1%}")
    if "mean_iou" in entry and scores["mean_iou"] is not None:
        rows["mean IoU, perturbed"] = f"{scores['mean_iou']:.2%}"
    if pgd := entry.get("pgd"):
        rows["per-image PGD"] = (
            f"{pgd['accuracy']:.1%} {'unchanged' if entry['accuracy'] is None else 'accuracy'} "
            f"at {_levels(pgd['eps'])} grey levels, on {pgd['images']} images"
        )
    if attack["execution"]:
        rows["attacked as"] = attack["execution"]
    width = max(map(len, rows))
    for name, value in rows.items():
        say(f"{name:<{width}}  {value}")
    for note in attack["notes"]:
        say(note)


def say_table(entries: Sequence[Entry]) -> None:
    """One line a model."""
    score, heading = ("mean_iou", "mean IoU") if "mean_iou" in entries[0] else ("accuracy",) * 2
    rows = [("model", heading, "eps_uni", "attack", "noise")]
    for entry in entries:
        attack = entry["attack"]
        rates = (attack["scores"]["success_rate"], attack["noise_rate"])
        shown = (f"{entry[score]:.1%}", _eps_uni(entry), *(f"{rate:.1%}" for rate in rates))
        rows.append((entry["name"], *shown))  # type: ignore[arg-type]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        say("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))
    say(
        f"eps_uni: the smallest radius found, in grey levels, at which the "
        f"{success_name(entries[0]['attack'])} is {entries[0]['rate']:.0%}.\n"
        "attack, noise: that rate under the perturbation, and under random noise of its size."
    )


def brief(entry: Entry) -> str:
    iou = f", mean IoU {entry['mean_iou']:.1%}" if "mean_iou" in entry else ""
    return f"accuracy {entry['accuracy']:.1%}{iou}, eps_uni {_eps_uni(entry)}"


def _eps_uni(entry: Entry, unit: str = "") -> str:
    found = "not reached" if entry["eps_uni"] is None else _levels(entry["eps_uni"]) + unit
    return found if entry["attack"]["reliable"] else f"{found} (unreliable)"


def _levels(eps: float) -> str:
    return f"{eps * 255:.3g}"
