"""From a grid's combinations to the distinct runs that they mean, each with its folder's name."""

from collections.abc import Iterable
from dataclasses import asdict, replace

from sat_ext.data import Splits
from sat_ext.training.settings import DEFENSE_SETTINGS, RADII, Settings

_ALWAYS_NAMED = {"sharedness": "s", "sigma": "sigma", "eps": "eps"}


def distinct_cells(
    grid: Iterable[tuple[Settings, tuple[str, ...]]], data: Splits
) -> dict[str, Settings]:
    """Resolved settings by name. A name does not change when a list in the grid grows."""
    names: dict[Settings, str] = {}
    for given, keys in grid:
        settings = _canonical(given, data)
        names.setdefault(settings, _name(settings, keys))
    cells = {name: settings for settings, name in names.items()}
    if len(cells) < len(names):
        raise ValueError("two runs of the grid differ too little to be named apart")
    return cells


def _unused(settings: Settings) -> set[str]:
    return set(DEFENSE_SETTINGS) - set(settings.used())


def _canonical(settings: Settings, data: Splits) -> Settings:
    def resolved(settings: Settings) -> Settings:
        unused = {key: getattr(Settings, key) for key in _unused(settings)}
        plain = replace(settings, **unused)
        return plain.resolved(dense=data.dense, trained=True, **asdict(data.augment))

    settings = resolved(settings)
    # A pool keeps its own schedule, so even without a perturbation it is not the undefended run.
    if 0 in (settings.eps, settings.sigma, settings.beta) and not settings.pool_epochs:
        return resolved(replace(settings, defense="none"))
    if settings.defense == "shared" and settings.sharedness == 1:
        return replace(settings, defense="adversarial")
    return settings


def _name(settings: Settings, keys: tuple[str, ...]) -> str:
    parts = [settings.defense]
    if settings.norm != "linf":
        parts.append(settings.norm)
    for key in dict.fromkeys([*_ALWAYS_NAMED, *sorted(keys)]):
        value = getattr(settings, key)
        if key in ("defense", "norm") or key in _unused(settings):
            continue
        if isinstance(value, tuple):
            value = "_".join(map(str, value))
        elif isinstance(value, float) or key in RADII:
            value = f"{value * (255 if key in RADII and settings.norm == 'linf' else 1):g}"
        parts.append(
            f"{_ALWAYS_NAMED.get(key, key)}{'_' * str(value)[:1].isalpha()}{value}".lower()
        )
    return "-".join(parts)
