"""What all figures share: their look, and that no name in them is read as TeX."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import matplotlib.style
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from sat_ext.report.runs import Result

INK, MUTED, FAINT, WRONG = "#1d2330", "#687082", "#e3e6ec", "#c2331f"
# After Okabe and Ito: told apart with any colour vision.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6B4C9A", "#555555")
# For the scripts that matplotlib's own font lacks.
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")
_STYLE = {
    "font.size": 9.5,
    "text.color": INK,
    "axes.edgecolor": "#b9bfcb",
    "axes.labelcolor": MUTED,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.markersize": 4,
}

More = ParamSpec("More")
Drawing = Callable[Concatenate[Sequence[Result], More], Figure]
Item = TypeVar("Item")


class NothingToDraw(ValueError):
    """None of the results has what a figure shows."""


def styled(draw: Drawing[More]) -> Drawing[More]:
    @wraps(draw)
    def drawn(results: Sequence[Result], /, *args: More.args, **kwargs: More.kwargs) -> Figure:
        installed = set(font_manager.get_font_names())
        fonts = ["DejaVu Sans", *(font for font in _FALLBACK_FONTS if font in installed)]
        with matplotlib.style.context(["default", _STYLE | {"font.family": fonts}]):
            figure = draw(results, *args, **kwargs)
            for text in figure.findobj(Text):
                text.set_parse_math(False)
        FigureCanvasAgg(figure)
        return figure

    return drawn


def having(
    results: Sequence[Result], what: str, part: Callable[[Result], Item | None]
) -> list[tuple[Result, Item, str]]:
    """The results that have `part`, with it and with a colour that is theirs in every figure."""
    found = [(r, p, colour(n)) for n, r in enumerate(results) if (p := part(r))]
    if not found:
        raise NothingToDraw(f"none of these results has {what}")
    return found


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def shortened(text: str, length: int) -> str:
    """Cut in the middle, since namesakes differ at either end."""
    half = length // 2
    return text if len(text) <= length else f"{text[: length - half - 1]}…{text[-half:]}"
