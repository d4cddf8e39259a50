"""The names by which the command line, recipes and stored files refer to the package's parts.

A class is imported only when it is asked for, so that listing the choices does not wait for torch.
"""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any


class Registry(Mapping[str, Any]):
    """Classes by name, each given as `module:Class` within the package `sat_ext.{package}`."""

    def __init__(self, kind: str, package: str, homes: dict[str, str]) -> None:
        self.kind, self._package, self._homes = kind, package, homes

    def __getitem__(self, name: str) -> Any:
        return resolve_name(f"sat_ext.{self._package}.{self._homes[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def find(self, name: str) -> Any:
        """The class of this name, or an error that lists the choices."""
        if name not in self:
            raise ValueError(f"{self.kind} must be one of {', '.join(self)}, not {name!r}")
        return self[name]


NORMS = Registry("norm", "threats", {"linf": "linf:Linf", "l2": "l2:L2"})

METHODS = Registry(
    "method",
    "attacks",
    {
        "portfolio": "portfolio:Portfolio",
        "spgd": "spgd:Spgd",
        "sga": "sga:Sga",
        "deepfool": "deepfool:DeepFool",
        "scores": "score_search:ScoreSearch",
    },
)

DEFENSES = Registry(
    "defense",
    "defenses",
    {
        "none": "criterion:PlainLoss",
        "shared": "shared:SharedAdversarialLoss",
        "adversarial": "shared:AdversarialLoss",
        "warm": "warm:WarmAdversarialLoss",
        "trades": "trades:TradesLoss",
        "fixed-pool": "fixed_pool:FixedPoolLoss",
        "fictitious-play": "fictitious_play:FictitiousPlayLoss",
        "free": "free:FreeUniversalLoss",
        "alternating": "alternating:AlternatingUniversalLoss",
    },
)
