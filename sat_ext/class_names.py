"""ImageNet's classes. Reports need them too, so this imports nothing else of the package."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files


@cache
def imagenet_classes(subset: bool = False) -> tuple[str, ...]:
    """ImageNet's 1,000 WordNet ids in the order that models use, or the 200 of Tiny ImageNet."""
    name = "imagenet200_wnids.txt" if subset else "imagenet_wnids.txt"
    return tuple((files("sat_ext") / "data" / "assets" / name).read_text().split())


def display_names(names: Sequence[str]) -> tuple[str, ...]:
    """`names` for people to read: ImageNet's WordNet ids become words."""
    if set(names).isdisjoint(imagenet_classes()):
        return tuple(names)
    from torchvision.models import ResNet18_Weights

    words = dict(zip(imagenet_classes(), ResNet18_Weights.DEFAULT.meta["categories"], strict=True))
    return tuple(words.get(name, name) for name in names)
