"""The figures made of images. Each raises `NothingToDraw` if no result has saved examples."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import NDArray

from sat_ext.examples import Examples
from sat_ext.report.findings import percent
from sat_ext.report.runs import Result
from sat_ext.report.style import FAINT, INK, MUTED, WRONG, having, shortened, styled

# In inches.
_WIDTH, _MARGIN, _NAMES, _GAP, _LINE = 10.8, 0.08, 1.75, 0.09, 0.17
_KEYED_CLASSES = 24


@styled
def perturbed_images(results: Sequence[Result]) -> Figure:
    """Each model's perturbation, and test images under it with their predictions. Unamplified."""
    shown = having(results, "examples of classification", lambda r: _examples(r, dense=False))
    sheet = _Sheet(shown[0][1], 1 + max(4, *(len(examples.images) for _, examples, _ in shown)))
    for result, examples, shade in shown:
        truth = examples.clean_predictions if examples.labels is None else examples.labels
        if sheet.is_new(examples):
            sheet.next_row()
            known = "predicted" if examples.labels is None else "true"
            sheet.heading("clean images", [f"and their {known} classes"])
            for column, (image, label) in enumerate(zip(examples.images, truth, strict=True), 1):
                sheet.cell(column, _pixels(image), result.class_name(label))
        sheet.next_row()
        sheet.model(result, shade, results)
        sheet.cell(0, _on_grey(examples.delta), "perturbation", MUTED)
        for index, found in enumerate(examples.predictions):
            mark, ink = ("✓", INK) if found == truth[index] else ("✗", WRONG)
            caption = f"{mark} {result.class_name(found)}"
            sheet.cell(index + 1, _pixels(examples.perturbed[index]), caption, ink)
    return sheet.finished()


@styled
def perturbations(results: Sequence[Result], amplify: bool = True) -> Figure:
    """The perturbations for a few radii, on mid-grey, each with its gain and its success."""
    shown = having(
        results, "a perturbation", lambda r: r.examples if r.examples and r.attack.eps else None
    )
    columns = max(len(examples.radii) for _, examples, _ in shown)
    sheet = _Sheet(shown[0][1], max(columns, 3 if len(shown) == 1 else 5 if len(shown) < 4 else 7))
    for result, examples, shade in shown:
        sheet.next_row()
        sheet.heading(result.marked, [], shade)
        rates = {point.eps: point.rate for point in result.attack.curve}
        rates[result.attack.eps] = result.attack.scores.success_rate
        for column, (eps, delta) in enumerate(zip(examples.radii, examples.deltas, strict=True)):
            largest = float(np.abs(delta).max())
            gain = max(int(0.5 / largest), 1) if amplify and largest else 1
            success = f": {percent(rates[eps])}" if eps in rates else ""
            scale = f"amplified {gain}×" if gain > 1 else "not amplified"
            caption = f"ε = {result.attack.unit.number(eps)}{success}\n{scale}"
            sheet.cell(column, _on_grey(delta, gain), caption)
    return sheet.finished()


@styled
def segmentation_panel(results: Sequence[Result], scene: int = 0) -> Figure:
    """One of the saved test scenes, clean and perturbed, as each model sees it. Unamplified."""
    shown = having(results, "examples of segmentation", lambda r: _examples(r, dense=True))
    sheet = _Sheet(shown[0][1], 4)
    for result, examples, shade in shown:
        colours = _palette(result)
        if sheet.is_new(examples):
            sheet.next_row()
            sheet.heading("test scene", [])
            sheet.cell(1, _pixels(examples.images[scene]), "image")
            if examples.labels is not None:
                sheet.cell(2, colours[examples.labels[scene]], "true classes")
            if (target := examples.target) is not None:
                if target.size == 1:
                    target = np.full(examples.images.shape[2:], target.item())
                sheet.cell(3, colours[target], "the attack's target")
        sheet.next_row()
        sheet.model(result, shade, results)
        sheet.cell(0, _on_grey(examples.delta), "perturbation")
        sheet.cell(1, _pixels(examples.perturbed[scene]), "perturbed image")
        sheet.cell(2, colours[examples.clean_predictions[scene]], "prediction, clean")
        sheet.cell(3, colours[examples.predictions[scene]], "prediction, perturbed")
    result, examples, _ = shown[0]
    colours, count = _palette(result), len(result.class_names)
    masks = [examples.clean_predictions[scene], examples.predictions[scene]]
    areas = np.bincount(np.ravel(masks), minlength=count)
    largest = sorted(np.argsort(-areas[:count], kind="stable")[:_KEYED_CLASSES])
    return sheet.finished([(result.class_name(index), colours[index]) for index in largest])


class _Sheet:
    """Rows of captioned images on one pair of axes, in inches: far quicker than one pair each."""

    def __init__(self, like: Examples, columns: int) -> None:
        height, width = like.images.shape[2:]
        self._step = (_WIDTH - _NAMES) / columns
        self._width = self._step - _GAP
        self._height = max(self._width * min(height / width, 1.5), 0.9)
        self._top = self._bottom = self._right = _MARGIN
        self._last: Examples | None = None
        self._figure = Figure()
        self._axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()

    def is_new(self, examples: Examples) -> bool:
        """Whether these are other images, or another target, than in the row above."""
        last, self._last = self._last, examples
        parts = (
            "images",
            "target",
            "labels" if examples.labels is not None else "clean_predictions",
        )
        return last is None or not all(
            np.array_equal(getattr(last, part), getattr(examples, part)) for part in parts
        )

    def next_row(self) -> None:
        self._top = self._bottom
        self._bottom += self._height + _LINE + 1.5 * _GAP

    def heading(self, name: str, facts: list[str], ink: str = INK) -> float:
        """Returns where the text ends."""
        lines = textwrap.wrap(shortened(name, 42), 16)[:3]
        self._text(_MARGIN, self._top, "\n".join(lines), ink, weight="bold", size=10.5)
        top = self._top + 0.19 * len(lines) + 0.03
        for number, fact in enumerate(facts):
            self._text(_MARGIN, top + _LINE * number, fact, MUTED, size=9)
        self._bottom = max(self._bottom, top + _LINE * len(facts) + 0.25)
        return top + _LINE * len(facts)

    def model(self, result: Result, ink: str, among: Sequence[Result]) -> None:
        """Its name, its numbers, and a bar that compares its perturbation with reliable ones."""
        attack = result.attack
        facts = [f"{percent(result.quality)} {result.quality_name}"] * (result.quality is not None)
        effect = "changed" if result.quality is None else "errors"
        rate = attack.scores.success_rate
        facts.append(f"{rate:.0%} {'on target' if attack.targeted else effect}")
        facts.append(f"at {attack.unit.format(attack.eps)}")
        end = self.heading(result.marked, facts, ink)
        attacks = filter(None, (other.entry.attack for other in among))
        sizes = [other.eps for other in attacks if other.unit == attack.unit and other.reliable]
        if attack.reliable and len(sizes) > 1 and (largest := max(sizes)):
            for share, shade in ((1, FAINT), (attack.eps / largest, ink)):
                bar = Rectangle((_MARGIN, end + 0.03), 1.4 * share, 0.08, color=shade, lw=0)
                self._axes.add_patch(bar)

    def cell(self, column: int, image: NDArray[np.uint8], caption: str, ink: str = INK) -> None:
        left = _NAMES + column * self._step
        scale = min(self._width / image.shape[1], self._height / image.shape[0])
        height, width = image.shape[0] * scale, image.shape[1] * scale
        extent = (left, left + width, self._top + height, self._top)
        self._axes.imshow(image, extent=extent, aspect="auto", interpolation="auto")
        fits = int(self._step / 0.068)
        lines = [part for line in caption.split("\n") for part in textwrap.wrap(line, fits)]
        if len(lines) > 2:
            lines = [lines[0], f"{lines[1][: fits - 1]}…"]
        self._text(left + width / 2, extent[2] + 0.04, "\n".join(lines), ink, ha="center", size=8.5)
        self._bottom = max(self._bottom, extent[2] + _LINE * len(lines) + 1.2 * _GAP)
        self._right = max(self._right, left + self._step)

    def finished(self, key: Sequence[tuple[str, NDArray[np.uint8]]] = ()) -> Figure:
        if key:
            patches = [Patch(fc=tuple(shade / 255), ec=MUTED, lw=0.4) for _, shade in key]
            names = [shortened(name, 16) for name, _ in key]
            self._figure.legend(patches, names, loc="lower center", ncols=6)
            self._bottom += 0.15 + 0.2 * -(-len(key) // 6)
        self._figure.set_size_inches(self._right, self._bottom)
        self._axes.set(xlim=(0, self._right), ylim=(self._bottom, 0))
        return self._figure

    def _text(self, x: float, y: float, text: str, ink: str, **more: Any) -> None:
        self._axes.text(x, y, text, color=ink, va="top", **more)


def _examples(result: Result, dense: bool) -> Examples | None:
    return result.examples if result.run.data.dense == dense else None


def _pixels(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """[C, H, W] as RGB, so that no colour map can rescale a grey image."""
    return (image[:3] if len(image) >= 3 else image[[0, 0, 0]]).transpose(1, 2, 0)


def _on_grey(delta: NDArray[np.float16], gain: int = 1) -> NDArray[np.uint8]:
    levels = np.rint(128 + delta.astype(np.float32) * 255 * gain)
    return _pixels(levels.clip(0, 255).astype(np.uint8))


def _palette(result: Result) -> NDArray[np.uint8]:
    """A colour for each mask value: the data set's own if it has any, and black for void."""
    count = len(result.attack.scores.predicted)
    spare = np.concatenate([colormaps[name](range(20), bytes=True) for name in ("tab20", "tab20b")])
    spare = np.concatenate([spare[::2], spare[1::2]])[:, :3]
    colours = np.zeros((max(count, 256), 3), np.uint8)
    colours[:count] = np.resize(spare, (count, 3))
    if own := result.run.data.palette:
        colours[: len(own)] = own
    return colours
