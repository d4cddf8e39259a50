"""`sat-ext attack` and `sat-ext evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from sat_ext.cli import options
from sat_ext.cli.options import option, radius
from sat_ext.cli.progress import Display, say
from sat_ext.cli.report import say_report
from sat_ext.cli.summary import say_details

if TYPE_CHECKING:
    from sat_ext.evaluation.robustness import Trial

_ATTACK = "Attack"
Method = Annotated[
    Literal["portfolio", "spgd", "sga", "deepfool"],
    option(_ATTACK, "portfolio, spgd (the paper's), sga or deepfool.", "NAME"),
]
Budget = Annotated[
    int | None,
    option(_ATTACK, "Input gradients for a radius; by default it suits the device.", min=1),
]
Target = Annotated[
    str | None,
    option(_ATTACK, "A class's name or number; as a scene, scene:N or a mask image.", "T"),
]
Mask = Annotated[Path | None, option(_ATTACK, "An image: only its white parts change.", "FILE")]
TestImages = Annotated[
    int | None, option(_ATTACK, "To score perturbations on; 2,000, or 100 scenes.", min=1)
]
Analyses = Annotated[bool, option(_ATTACK, "Add the risk ladder and per-image PGD.")]
Fast = Annotated[bool, option(_ATTACK, "Attack a frozen model, and replay CUDA graphs.")]


def attack(
    data: options.Data,
    model: options.Model,
    eps: Annotated[float, option(None, "The radius, such as 10/255.", "R", parser=radius)],
    out: options.Out,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    void: options.Void = None,
    held_out: options.HeldOut = 0.2,
    split_seed: options.SplitSeed = 0,
    validation: options.Validation = False,
    method: Method = "portfolio",
    budget: Budget = None,
    target: Target = None,
    mask: Mask = None,
    test_images: TestImages = None,
    analyses: Analyses = False,
    fast: Fast = True,
    device: options.Device = None,
    seed: options.Seed = 0,
) -> None:
    """Fit one perturbation of a given radius, and score it on held-out images."""
    _measure("attack", **locals())


def evaluate(
    data: options.Data,
    model: options.Model,
    out: options.Out,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    void: options.Void = None,
    held_out: options.HeldOut = 0.2,
    split_seed: options.SplitSeed = 0,
    validation: options.Validation = False,
    rate: Annotated[
        float | None,
        option(_ATTACK, "The success to reach; 0.75, or 0.95 of pixels.", min=0, max=1),
    ] = None,
    perturbation: Annotated[
        Path | None, option(_ATTACK, "Score this saved one, and search for none.", "FILE")
    ] = None,
    method: Method = "portfolio",
    budget: Budget = None,
    target: Target = None,
    mask: Mask = None,
    test_images: TestImages = None,
    analyses: Analyses = True,
    fast: Fast = True,
    device: options.Device = None,
    seed: options.Seed = 0,
) -> None:
    """Find the smallest radius at which one perturbation fools a model."""
    _measure("evaluate", **locals())


def _measure(command: str, out: Path, device: str | None, **arguments: Any) -> None:
    from sat_ext.cli.devices import on_device
    from sat_ext.evaluation.assessment import assess
    from sat_ext.evaluation.inputs import load_for_attack
    from sat_ext.results import claimed, write_results
    from sat_ext.runtime import ranks

    with claimed(out, command, arguments) as recorded, on_device(device) as where:
        network, splits, plan = load_for_attack(**arguments)
        say(
            f"{splits.name}: {len(splits.train):,} images to fit on and {len(splits.test):,} "
            f"held out, of {'x'.join(map(str, splits.shape))}; {arguments['model']} on {where}"
        )
        with Display() as display:
            entry = assess(network.to(where), splits, plan, out=out, progress=Trials(display))
        if ranks.rank() == 0:
            name = Path(arguments["weights"] or arguments["model"]).name
            write_results(out, command, splits, [{"name": name, **entry}], arguments=recorded)
    say_details(entry)
    say(f"the perturbation and the results are in {out}")
    say_report(out)


class Trials:
    """The `progress` callback of `assess`. A search tries about ten radii."""

    def __init__(self, display: Display, prefix: str = "", lines: bool = True) -> None:
        self._display, self._prefix, self._lines = display, prefix, lines
        self._done = 0

    def __call__(self, stage: str, trial: "Trial | None") -> None:
        if trial is not None:
            self._done += 1
            if self._lines:
                say(f"{trial.eps * 255:7.2f} grey levels: {trial.scores.success_rate:6.1%}")
        done = min(self._done, 10) if stage == "attacking" else 11
        self._display.update(self._prefix + stage, done, 12)
