"""Everything that decides the weights a run ends with.

The command line builds its options from these fields, so only their use imports torch or pydantic.
"""

import math
from dataclasses import dataclass, field, fields
from functools import cache
from itertools import pairwise
from typing import Any, Literal

from sat_ext.registry import DEFENSES, NORMS

RADII = ("eps", "step_size")
DEFENSE_SETTINGS = (
    *("norm", "eps", "sharedness", "sigma", "beta", "steps", "step_size"),
    *("pool_size", "pool_images", "pool_epochs", "pool_passes"),
)
_PEAK_RATES = {"sgd": (0.15, 0.03), "adam": (2e-3, 2e-4)}  # From scratch, and fine-tuning.
_RISING_SHARE = 0.2


def parse_radius(text: str) -> float:
    """A radius in pixel units, from `8/255` or `0.031`. How large it may be depends on the norm."""
    top, slash, bottom = str(text).partition("/")
    try:
        return float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{text} is not a number or a fraction such as 8/255") from None


def _setting(description: str, default: Any = None, **limits: Any) -> Any:
    return field(default=default, metadata={"description": description, **limits})


@dataclass(frozen=True)
class Settings:
    """How to train. None stands for a default that depends on the defense, data or model.

    docs/training.md lists those defaults. Radii are in pixel units.
    """

    defense: str = _setting(f"One of {', '.join(DEFENSES)}.", "shared")
    eps: float | None = _setting("The radius of the perturbations; for shared, 14/255.", ge=0)
    sharedness: int | None = _setting("How many images share a perturbation; for shared, 64.", ge=1)
    sigma: float | None = _setting("The perturbed images' weight; for shared, 0.7.", ge=0, le=1)
    steps: int | None = _setting("How many steps the adversary takes; for shared, 4.", ge=1)
    step_size: float | None = _setting("The size of each step; for shared, 2 eps / steps.", ge=0)
    pool_size: int | None = _setting("How many perturbations a round makes or warm keeps.", ge=1)
    pool_images: int | None = _setting("How many images each perturbation is fitted to.", ge=1)
    pool_epochs: int | None = _setting("How many epochs a round of a pool lasts.", ge=1)
    pool_passes: int = _setting("The most passes that DeepFool makes over its images.", 5, ge=1)

    epochs: int | None = _setting("How many epochs to train; 24, or 14 when fine-tuning.", ge=1)
    batch_size: int | None = _setting("Images a step over all GPUs; 128, or 8 with masks.", ge=1)
    optimizer: Literal["sgd", "adam"] = _setting("SGD with Nesterov momentum, or AdamW.", "sgd")
    lr: float | None = _setting("The peak learning rate; for SGD 0.15, or 0.03 to fine-tune.", gt=0)
    schedule: Literal["triangular", "step"] = _setting("How the learning rate moves.", "triangular")
    milestones: tuple[int, ...] = _setting("The epochs after which `step` divides it by 10.", ())
    momentum: float = _setting("The momentum of SGD, or the first beta of Adam.", 0.9, ge=0, lt=1)
    weight_decay: float = _setting("The decay of all weights but biases and norms.", 5e-4, ge=0)
    label_smoothing: float = _setting("The label smoothing of the training loss.", 0.1, ge=0, le=1)
    fine_tune: bool | None = _setting("Use the gentler lr and epochs; on if weights are loaded.")
    shift: int | None = _setting("Shift each image by up to this many pixels.", ge=0)
    flip: bool | None = _setting("Mirror half of the images.")
    precision: Literal["auto", "bf16", "fp32"] = _setting("The training pass's precision.", "auto")
    fast: bool = _setting("Attack an accelerated model, and replay CUDA graphs.", True)
    seed: int = _setting("The seed of everything random.", 0, ge=0, lt=2**63)
    norm: str = _setting(f"The norm in which eps is measured: {' or '.join(NORMS)}.", "linf")
    beta: float | None = _setting("The weight of the KL divergence in trades; 6 by default.", ge=0)

    def __post_init__(self) -> None:
        if isinstance(self.milestones, list):  # As TOML and JSON give them.
            object.__setattr__(self, "milestones", tuple(self.milestones))
        try:
            _schema()(**vars(self))
        except ValueError as invalid:
            error = invalid.errors()[0]  # type: ignore[attr-defined]
            wanted = error["msg"].replace("Input should", f"{error['loc'][0]} must")
            raise ValueError(f"{wanted}, not {error['input']!r}") from None
        for name in RADII:
            if self.norm == "linf" and (size := getattr(self, name) or 0) > 1:
                hint = f"for grey levels write {size:g}/255"
                raise ValueError(f"{name} must be at most 1, such as 8/255: {hint}")
        if any(a >= b for a, b in pairwise((0, *self.milestones))):
            raise ValueError(f"milestones must be rising epoch numbers, not {self.milestones}")
        if self.milestones and self.schedule != "step":
            raise ValueError(f"milestones belong to the step schedule, not to {self.schedule}")
        if self.defense == "adversarial" and self.sharedness not in (None, 1):
            raise ValueError(f"sharedness must be 1 for this defense, not {self.sharedness}")

    def resolved(self, *, dense: bool, trained: bool, shift: int, flip: bool) -> "Settings":
        """With the defaults for this data and model filled in."""
        fine_tune = trained if self.fine_tune is None else self.fine_tune
        batch_size = self.batch_size or (8 if dense else 128)
        peak = _PEAK_RATES[self.optimizer][fine_tune]
        kind = DEFENSES[self.defense]
        defaults = {
            "fine_tune": fine_tune,
            "batch_size": batch_size,
            "epochs": 14 if fine_tune else 24,
            "lr": peak * min(1.0, math.sqrt(batch_size / 128)),
            "steps": 4,
            "shift": shift,
            "flip": flip,
        } | kind.defaults(batch_size)
        if defaults.get("sharedness"):
            defaults["sharedness"] = min(defaults["sharedness"], batch_size)
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.defense == "none":
            given |= {"eps": 0.0, "sigma": 0.0}
        if dense and not kind.takes_dense_labels:
            raise ValueError(f"the {self.defense} defense is for classification only")
        if self.norm != "linf" and "eps" not in given:
            raise ValueError(f"give eps: the default radius is for linf, not for {self.norm}")
        if "sharedness" in self.used() and (self.sharedness or 1) > batch_size:
            raise ValueError(
                f"sharedness {self.sharedness} is more than a batch of {batch_size} images holds"
            )
        return Settings(**{name: defaults.get(name) for name in vars(self)} | given)

    def used(self) -> list[str]:
        """Those of `DEFENSE_SETTINGS` that this defense reads: the ones its constructor names."""
        taken = DEFENSES[self.defense].arguments()
        return [name for name in DEFENSE_SETTINGS if name.replace("norm", "eps") in taken]

    @property
    def round_epochs(self) -> int | None:
        """The epochs after each of which the model counts as finished, if the run has rounds."""
        return self.pool_epochs if self.defense == "fixed-pool" else None

    def learning_rate(self, epoch: float) -> float:
        """The rate of resolved settings after `epoch` epochs, which need not be whole."""
        assert self.lr is not None and self.epochs is not None
        if self.schedule == "step":
            return self.lr / 10 ** sum(epoch >= milestone for milestone in self.milestones)
        # Each round ends in a model that is scored, so each has its own cycle.
        length = self.round_epochs or self.epochs
        start = epoch - epoch % length
        position = (epoch - start) / min(length, self.epochs - start)
        return self.lr * min(position / _RISING_SHARE, (1 - position) / (1 - _RISING_SHARE))


def annotations() -> dict[str, Any]:
    """Each setting's type, with the registry's names as the choices of `defense` and `norm`."""
    choices: Any = Literal
    named = {"defense": choices[tuple(DEFENSES)], "norm": choices[tuple(NORMS)]}
    return {setting.name: named.get(setting.name, setting.type) for setting in fields(Settings)}


@cache
def _schema() -> Any:
    from pydantic import ConfigDict, Field, create_model

    kinds = annotations()
    typed: Any = {f.name: (kinds[f.name], Field(**f.metadata)) for f in fields(Settings)}
    config = ConfigDict(strict=True, allow_inf_nan=False)
    return create_model("Settings", __config__=config, **typed)
