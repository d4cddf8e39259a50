"""What the commands print about a model's entry in `results.json`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sat_ext.cli.progress import say
from sat_ext.records.results import Entry

if TYPE_CHECKING:
    from sat_ext.data import Splits
    from sat_ext.models import Model

_ROUNDED = "eps_uni rounded up, so that it works in 8-bit files"


def say_understood(data: "Splits", model: "Model", name: str, device: object) -> None:
    """The first lines of a command, by which a user sees a misreading before any work is done."""
    say(data.describe())
    buffers = (model.normalize.mean, model.normalize.std)
    mean, std = (",".join(f"{value:.4g}" for value in t.flatten().tolist()) for t in buffers)
    scaled = "as they are" if (mean, std) == ("0", "1") else f"less {mean}, divided by {std}"
    say(f"The model {name} runs on {device}, and gets pixels in [0, 1] {scaled}.")


def say_details(entry: Entry) -> None:
    rows = {} if entry.accuracy is None else {"clean accuracy": _clean(entry)}
    if entry.execution:
        rows["trained as"] = entry.execution
    if attack := entry.attack:
        scores, unit, (low, high) = attack.scores, attack.unit, attack.scores.interval
        if entry.rate:
            rows[f"eps_uni at {entry.rate:.0%}"] = _eps_uni(entry)
        rows["perturbation"] = f"{unit.format(attack.eps)}, by {attack.method}"
        rows["perturbation"] += f"; {_ROUNDED}" * entry.rounded_up
        rows[attack.success_name] = (
            f"{scores.success_rate:.1%} (95% interval {low:.1%} to {high:.1%}) "
            f"on {scores.images:,} held-out images{' (unreliable)' * (not attack.reliable)}"
        )
        rows["  under random noise"] = f"{attack.noise_rate:.1%}"
        rows.setdefault("fooling rate", f"{scores.fooling_rate:.1%}")
        if entry.mean_iou is not None:
            rows["mean IoU, perturbed"] = f"{scores.mean_iou:.2%}"
        if pgd := entry.pgd:
            rows["per-image PGD"] = (
                f"{pgd.accuracy:.1%} {'unchanged' if entry.accuracy is None else 'accuracy'} "
                f"at {unit.format(pgd.eps)}, on {pgd.images} images"
            )
        if attack.execution:
            rows["attacked as"] = attack.execution
    for name, value in rows.items():
        say(f"{name:<{max(map(len, rows))}}  {value}")
    for note in attack.notes if attack else ():
        say(note)


def say_table(entries: Sequence[Entry]) -> None:
    """One line for each model, all of which were searched in one way."""
    quality = "mean IoU" if entries[0].mean_iou else "accuracy"
    rows, doubts = [["model", quality, "eps_uni", "95% interval", "saved", "attack", "noise"]], []
    for entry in entries:
        attack = entry.attack
        assert attack is not None
        rates = (f"{rate:.1%}" for rate in (attack.scores.success_rate, attack.noise_rate))
        radii = entry.radius(), entry.interval(), attack.unit.number(attack.eps)
        rows.append([entry.name, f"{entry.mean_iou or entry.accuracy:.1%}", *radii, *rates])
        doubts += [f"{entry.name}: {attack.doubts}"] * (not attack.reliable)
        meaning = f"in {attack.unit.words}, at which the {attack.success_name} is {entry.rate:.0%}"
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        say("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]))
    say(f"eps_uni: the smallest radius found, {meaning}.")
    rounded = f"; {_ROUNDED}" * any(entry.rounded_up for entry in entries)
    say(f"saved: the radius of the saved perturbation{rounded}.")
    say("attack, noise: that rate under this perturbation, and under random noise of its size.")
    for line in doubts:
        say(line)


def brief(entry: Entry) -> str:
    doubts = f". {entry.attack.doubts}" if entry.attack and entry.attack.doubts else ""
    return f"accuracy {_clean(entry)}, eps_uni {_eps_uni(entry)}{doubts}"


def _eps_uni(entry: Entry) -> str:
    return entry.radius(words=True) + f", 95% interval {entry.interval()}" * bool(entry.interval())


def _clean(entry: Entry) -> str:
    iou = "" if entry.mean_iou is None else f", mean IoU {entry.mean_iou:.2%}"
    return f"{entry.accuracy:.2%}{iou}"
