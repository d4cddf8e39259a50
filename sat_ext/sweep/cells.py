"""From a grid's combinations to the distinct runs that they mean, each with its folder's name."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from sat_ext.data import Splits
from sat_ext.training.settings import Settings

_HEAP = ("sharedness", "steps", "step_size")
_POOL = ("pool_size", "pool_images", "pool_epochs", "pool_passes")
_UNUSED = {
    "none": ("eps", "sigma", *_HEAP, *_POOL),
    "shared": _POOL,
    "adversarial": ("sharedness", *_POOL),
    "warm": _POOL[1:],
    "fixed-pool": _HEAP,
    "fictitious-play": _HEAP,
    "free": (*_HEAP, *_POOL),
}
_ALWAYS_NAMED = {"sharedness": "s", "sigma": "sigma", "eps": "eps"}


def distinct_cells(
    grid: Iterable[tuple[Settings, tuple[str, ...]]], data: Splits
) -> dict[str, Settings]:
    """Resolved settings by name. A name does not change when a list in the grid grows."""
    names: dict[Settings, str] = {}
    for given, keys in grid:
        settings = _canonical(given, data)
        if data.dense and settings.pool_epochs:
            raise ValueError(f"the {settings.defense} defense is for classification only")
        names.setdefault(settings, _name(settings, keys))
    cells = {name: settings for settings, name in names.items()}
    if len(cells) < len(names):
        raise ValueError("two runs of the grid differ too little to be named apart")
    return cells


def _canonical(settings: Settings, data: Splits) -> Settings:
    def resolved(settings: Settings) -> Settings:
        unused: dict[str, Any] = {key: getattr(Settings, key) for key in _UNUSED[settings.defense]}
        plain = replace(settings, **unused)
        return plain.resolved(dense=data.dense, trained=True, **asdict(data.augment))

    settings = resolved(settings)
    if settings.defense in ("shared", "adversarial", "warm", "free") and not (
        settings.eps and settings.sigma
    ):
        return resolved(replace(settings, defense="none"))
    if settings.defense == "shared" and settings.sharedness == 1:
        return replace(settings, defense="adversarial")
    return settings


def _name(settings: Settings, keys: tuple[str, ...]) -> str:
    parts = [str(settings.defense)]
    for key in dict.fromkeys([*_ALWAYS_NAMED, *sorted(keys)]):
        value = getattr(settings, key)
        if key == "defense" or key in _UNUSED[settings.defense]:
            continue
        if isinstance(value, tuple):
            value = "_".join(map(str, value))
        elif isinstance(value, float) or key in ("eps", "step_size"):
            value = f"{value * (255 if key in ('eps', 'step_size') else 1):g}"
        parts.append(
            f"{_ALWAYS_NAMED.get(key, key)}{'_' * str(value)[:1].isalpha()}{value}".lower()
        )
    return "-".join(parts)
