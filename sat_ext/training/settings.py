"""Everything that decides the weights a run ends with. It imports no torch, for `--help`."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, get_args

DefenseName = Literal[
    "none", "shared", "adversarial", "warm", "fixed-pool", "fictitious-play", "free"
]
OptimizerName = Literal["sgd", "adam"]
ScheduleName = Literal["triangular", "step"]
PrecisionName = Literal["auto", "bf16", "fp32"]

_CHOICES = {
    "defense": DefenseName,
    "optimizer": OptimizerName,
    "schedule": ScheduleName,
    "precision": PrecisionName,
}
_WHOLE_FROM_ONE = (
    *("sharedness", "steps", "epochs", "batch_size"),
    *("pool_size", "pool_images", "pool_epochs", "pool_passes"),
)
# The supplement's A.3 for the two baselines; Shafahi et al. perturb every image.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "none": {"eps": 0.0, "sigma": 0.0},
    "shared": {"eps": 14 / 255, "sigma": 0.7},
    "adversarial": {"eps": 4 / 255, "sigma": 0.7, "sharedness": 1},
    "warm": {"eps": 44 / 255, "sigma": 0.375, "steps": 1},
    "fixed-pool": {
        **{"eps": 10 / 255, "sigma": 0.5, "epochs": 25},
        **{"pool_size": 10, "pool_images": 10_000, "pool_epochs": 5},
    },
    "fictitious-play": {
        **{"eps": 10 / 255, "sigma": 0.25, "epochs": 45},
        **{"pool_size": 1, "pool_epochs": 1},
    },
    "free": {"eps": 8 / 255, "sigma": 1.0},
}
_PEAK_RATES = {"sgd": (0.15, 0.03), "adam": (2e-3, 2e-4)}  # From scratch, and fine-tuning.
_RISING_SHARE = 0.2


def parse_radius(text: str) -> float:
    """A radius in pixel units, from `8/255` or `0.031`."""
    top, slash, bottom = str(text).partition("/")
    try:
        value = float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text} is not a number or a fraction such as 8/255") from None
    if not 0 <= value <= 1:
        hint = f": for grey levels write {text}/255" if not slash and 1 < value <= 255 else ""
        raise ValueError(f"{text} is outside the pixel range [0, 1]{hint}")
    return value


@dataclass(frozen=True)
class Settings:
    """How to train. None stands for a default that depends on the defense, data or model.

    docs/training.md lists those defaults. Radii are in pixel units.
    """

    defense: DefenseName = "shared"
    eps: float | None = None
    sharedness: int | None = None
    """Images of the global batch that share a perturbation."""
    sigma: float | None = None
    """The weight of the perturbed images' loss; for `warm`, their share of the batch."""
    steps: int | None = None
    """Of the adversary."""
    step_size: float | None = None
    """Of the adversary: `2 * eps / steps` unless given, and for `warm` `eps / 2`."""
    pool_size: int | None = None
    """Perturbations that a baseline computes at a time, or that `warm` keeps: two a class."""
    pool_images: int | None = None
    """Training images to which each of them is fitted."""
    pool_epochs: int | None = None
    """Epochs from one such round to the next."""
    pool_passes: int = 5
    """The most passes that DeepFool makes over those images."""

    epochs: int | None = None
    batch_size: int | None = None
    """Over all ranks."""
    optimizer: OptimizerName = "sgd"
    lr: float | None = None
    """The schedule's highest learning rate."""
    schedule: ScheduleName = "triangular"
    milestones: tuple[int, ...] = ()
    """Epochs after which the `step` schedule divides the rate by ten."""
    momentum: float = 0.9
    weight_decay: float = 5e-4
    label_smoothing: float = 0.1
    fine_tune: bool | None = None
    """Whether the weights are worth keeping, which lowers the default `lr` and `epochs`."""
    shift: int | None = None
    flip: bool | None = None
    precision: PrecisionName = "auto"
    fast: bool = True
    """False runs the model as it is: the adversary does not rewrite it, and no graph replays it."""
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "milestones", tuple(self.milestones))  # TOML gives a list.
        for name, choices in _CHOICES.items():
            known = get_args(choices)
            self._require(name, getattr(self, name) in known, f"one of {', '.join(known)}")
        for name in _WHOLE_FROM_ONE:
            self._require_number(name, int, 1, math.inf, "a whole number of at least 1")
        for name in ("shift", "seed"):
            self._require_number(name, int, 0, 2**63 - 1, "a whole number of at least 0")
        for name in ("eps", "step_size"):
            self._require_number(name, float, 0, 1, "in [0, 1], such as 8/255 for 8 grey levels")
        for name in ("sigma", "label_smoothing"):
            self._require_number(name, float, 0, 1, "between 0 and 1")
        self._require_number("momentum", float, 0, 1 - 1e-9, "at least 0 and below 1")
        self._require_number("weight_decay", float, 0, 1e30, "zero or positive")
        self._require_number("lr", float, 1e-30, 1e30, "positive")
        for name in ("fine_tune", "flip", "fast"):
            self._require(name, isinstance(getattr(self, name), bool | None), "true or false")
        rising = all(type(b) is int and a < b for a, b in pairwise((0, *self.milestones)))
        self._require("milestones", rising, "rising epoch numbers")
        if self.milestones and self.schedule != "step":
            raise ValueError(f"milestones belong to the step schedule, not to {self.schedule}")
        if self.defense == "adversarial":
            self._require("sharedness", self.sharedness in (None, 1), "1 for this defense")

    def _require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {what}, not {getattr(self, name)!r}")

    def _require_number(self, name: str, kind: type, low: float, high: float, what: str) -> None:
        value = getattr(self, name)
        if value is not None or getattr(Settings, name) is not None:
            numeric = isinstance(value, int | kind) and not isinstance(value, bool)
            self._require(name, numeric and low <= value <= high, what)

    def resolved(self, *, dense: bool, trained: bool, shift: int, flip: bool) -> "Settings":
        """With the defaults for this data and model filled in."""
        fine_tune = trained if self.fine_tune is None else self.fine_tune
        batch_size = self.batch_size or (8 if dense else 128)
        peak = _PEAK_RATES[self.optimizer][fine_tune]
        heap = {"shared": min(64, batch_size), "warm": max(batch_size // 8, 1)}
        defaults = {
            "fine_tune": fine_tune,
            "batch_size": batch_size,
            "epochs": 14 if fine_tune else 24,
            "lr": peak * min(1.0, math.sqrt(batch_size / 128)),
            "sharedness": heap.get(self.defense),
            "steps": 4,
            "shift": shift,
            "flip": flip,
        } | _DEFAULTS[self.defense]
        open_: Any = {k: v for k, v in defaults.items() if getattr(self, k) is None}
        if self.defense == "none":
            open_ |= _DEFAULTS["none"]
        filled = replace(self, **open_)
        if filled.defense in heap and (filled.sharedness or 1) > batch_size:
            raise ValueError(
                f"sharedness {filled.sharedness} is more than a batch of {batch_size} images holds"
            )
        return filled

    def learning_rate(self, epoch: float) -> float:
        """The rate of resolved settings after `epoch` epochs, which need not be whole."""
        assert self.lr is not None and self.epochs is not None
        if self.schedule == "step":
            return self.lr / 10 ** sum(epoch >= milestone for milestone in self.milestones)
        # Each round of the fixed pool ends in a model that is scored, so each has its own cycle.
        length = (self.pool_epochs if self.defense == "fixed-pool" else None) or self.epochs
        start = epoch - epoch % length
        position = (epoch - start) / min(length, self.epochs - start)
        return self.lr * min(position / _RISING_SHARE, (1 - position) / (1 - _RISING_SHARE))
