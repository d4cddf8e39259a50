"""Labels that are slips of the pen, and would each become a class of their own."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from sat_ext.data.notices import notice

# A slip is made once or twice, and what was meant is many times as common.
_RAREST, _TIMES_AS_COMMON = 2, 5


def one_spelling(labels: Sequence[str]) -> dict[str, str]:
    """Each label's commonest spelling: `cat` for `Cat` or `cat.`. One letter keeps its case."""
    usual: dict[str, str] = {}
    spelling = {}
    for label, _ in Counter(labels).most_common():
        bare = label.strip(".,;:'\" ") or label
        spelling[label] = usual.setdefault(bare.casefold() if bare[1:] else bare, label)
        if spelling[label] != label:
            notice(f"took the label {label!r} for {spelling[label]!r}")
    return spelling


def strays(labels: Sequence[str], headers: Collection[str]) -> Iterator[tuple[str, str]]:
    """The labels that seem to be no class, each with what it seems to be."""
    counts = Counter(labels)
    # Where most classes are rare, as with the individuals of a species, rarity says nothing.
    rare = {label for label, count in counts.items() if count <= _RAREST}
    rare = rare if len(rare) <= len(labels) / 10 else set()
    for label, count in counts.items():
        parts = re.split(r"\s*[\s|;,]\s*", label)
        if len(parts) > 1 and all(part in counts for part in parts):
            yield label, "seems to name several classes"
        elif label in rare and label in headers:
            yield label, "seems to repeat the header"
        elif label in rare:
            common = [other for other, n in counts.items() if n >= count * _TIMES_AS_COMMON]
            if meant := resembled(label, common):
                yield label, f"is rare, and seems to be a slip for {meant!r}"


def resembled(name: str, others: Collection[str]) -> str | None:
    """The other name that is about one keystroke from `name`. Names with digits never are."""
    if len(name) < 3 or re.search(r"\d", name):
        return None
    close = difflib.get_close_matches(name, others, 1, 1 - 1.1 / len(name))
    return close[0] if close else None
