"""The cards that can be simulated."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    name: str
    capability: int  # 75 stands for compute capability 7.5.
    multiprocessors: int
    gib: float


CARDS = {
    "v100": Card("V100", 70, 80, 16),
    "t4": Card("T4", 75, 40, 15),
    "a100": Card("A100", 80, 108, 40),
}


def parse(names):
    """The cards of a list such as "a100,t4:8", where 8 is the memory in GiB."""
    cards = []
    for text in names.split(","):
        match = re.fullmatch(rf"({'|'.join(CARDS)})(?::(\d+\.?\d*))?", text.lower())
        if not match:
            raise ValueError(f"{text!r} is not a card: use {', '.join(CARDS)}, or t4:8 for 8 GiB")
        card = CARDS[match[1]]
        cards.append(card._replace(gib=float(match[2] or card.gib)))
    return cards
