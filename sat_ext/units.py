"""How the size of a perturbation is printed. Reports need this, so it imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    """Sizes are kept in pixel units, and shown as `eps * factor` followed by `words`."""

    norm: str
    """The name of the threat. Sizes in different norms cannot be compared."""
    words: str
    factor: float = 1.0

    def number(self, eps: float) -> str:
        return f"{eps * self.factor:.3g}"

    def format(self, eps: float) -> str:
        return f"{self.number(eps)} {self.words}"


GREY_LEVELS = Unit("linf", "grey levels", 255.0)
