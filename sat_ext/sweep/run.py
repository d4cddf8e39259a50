"""Running a recipe: each cell is a training run's folder, with a subfolder for each attack."""

import copy
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.evaluation.inputs import read_area, read_target
from sat_ext.evaluation.robustness import Trial
from sat_ext.models import Description, Model, load_model
from sat_ext.results import RESULTS_FILE, read_results, write_results
from sat_ext.runtime import ranks
from sat_ext.sweep.cells import distinct_cells
from sat_ext.sweep.recipe import Attack, Recipe
from sat_ext.sweep.table import CSV_FILE, write_csv
from sat_ext.training.checkpoint import checksum, identify
from sat_ext.training.inputs import load_for_training
from sat_ext.training.loop import Diverged, Progress
from sat_ext.training.run import train
from sat_ext.training.settings import Settings

PRETRAINED = "pretrained"
Entry = dict[str, Any]
Training = Callable[[str], Callable[[Progress], None] | None]
Attacking = Callable[[str], Callable[[str, Trial | None], None]]


class Sweep:
    """Making one loads the data and the model and checks all the rest, but writes nothing.

    Under `torch.distributed` every rank makes the same calls, and all must see the same `out`.
    """

    def __init__(
        self, recipe: Recipe, out: str | os.PathLike[str], device: torch.device | str = "cpu"
    ) -> None:
        self.recipe, self.out, self.device = recipe, Path(out), torch.device(device)
        seed = recipe.pretrain.seed if recipe.pretrain else 0
        self._start, self._about, self.data = load_for_training(**recipe.inputs, seed=seed)
        if not (recipe.pretrain or self._about.trained):
            raise ValueError(
                f"{recipe.inputs['model']} is not trained for these classes: "
                "name a trained run's folder as the model, or add a [pretrain] table"
            )
        self.cells: dict[str, Settings | None] = {PRETRAINED: recipe.pretrain}
        """The starting model first, whose settings are None unless the sweep trains it."""
        self.cells |= distinct_cells(recipe.grid, self.data)
        self.entries: list[Entry] = []
        self.failures: list[Entry] = []
        self._plans = [(attack, self._plan(attack)) for attack in recipe.attacks]
        self._origin = identify(self._start, self.data, recipe.pretrain or Settings())
        self._origin["normalisation"] = checksum(self._start.normalize.buffers())
        if (self.out / RESULTS_FILE).exists() and read_results(self.out)["command"] != "sweep":
            raise FileExistsError(
                f"{self.out} holds the results of another run: choose a new folder"
            )
        self.finished = [name for name in self.cells if self._is_finished(name)]

    def run(
        self,
        training: Training = lambda _: None,
        attacking: Attacking = lambda _: lambda *_: None,
    ) -> Iterator[tuple[str, list[Entry] | Exception]]:
        """Yield each cell's name with its entries, or with the error that it failed with.

        The arguments make progress callbacks from a cell's name. After each cell the results and
        the CSV are up to date.
        """
        self.entries, self.failures = [], []
        for name in self.cells:
            outcome: list[Entry] | Exception
            try:
                self.entries += (outcome := self._cell(name, training, attacking))
            except Exception as error:
                # Only divergence strikes all ranks at once; otherwise the others would hang.
                if name == PRETRAINED or (
                    ranks.world_size() > 1 and not isinstance(error, Diverged)
                ):
                    raise
                self.failures.append({"name": name, "error": str(error) or type(error).__name__})
                outcome = error.with_traceback(None)  # Its frames hold the cell's GPU memory.
            if ranks.rank() == 0:
                self._write()
            yield name, outcome

    def _cell(self, name: str, training: Training, attacking: Attacking) -> list[Entry]:
        settings, trained = self.cells[name], {}
        if settings is not None and name not in self.finished:
            model, about = self._model(None if name == PRETRAINED else PRETRAINED)
            trained = train(
                model,
                self.data,
                settings,
                out=self.out / name,
                description=about,
                device=self.device,
                progress=training(name),
            )
            self._wait_for_files()
        entries = []
        for path, epochs in self._models(name):
            for attack, plan in self._plans:
                if (entry := self._saved(name, path, attack)) is None:
                    folder, progress = self.out / path / attack.folder, attacking(name)
                    model = self._model(path)[0].to(self.device)
                    entry = trained | assess(model, self.data, plan, out=folder, progress=progress)
                    entry |= {"name": path, "baseline": name == PRETRAINED}
                    entry["attack"] |= {
                        "name": attack.name,
                        "target": attack.target,
                        "mask": attack.mask,
                    }
                    if trained:
                        entry["history"] = trained["history"][:epochs]
                    if ranks.rank() == 0:
                        identity = self._identity(name, attack)
                        write_results(folder, "evaluate", self.data, [entry], **identity)
                entries.append(entry | {"folder": f"{path}/{attack.folder}"})
        return entries

    def _models(self, name: str) -> list[tuple[str, int | None]]:
        """Each one's folder and epochs. Every round of a fixed pool is a point of its own."""
        settings, rounds = self.cells[name], []
        if name != PRETRAINED and settings and settings.defense == "fixed-pool":
            assert settings.pool_epochs and settings.epochs
            ends = range(settings.pool_epochs, settings.epochs, settings.pool_epochs)
            rounds = [(f"{name}/round-{number}", end) for number, end in enumerate(ends, 1)]
        return [*rounds, (name, None)]

    def _model(self, path: str | None) -> tuple[Model, Description]:
        """A copy of the one in a cell's folder, or for None of the one that the recipe names."""
        if path is None or (path == PRETRAINED and self.recipe.pretrain is None):
            return copy.deepcopy(self._start), self._about
        return load_model(self._about.spec, self.out / path)

    def _plan(self, attack: Attack) -> Plan:
        void = self.recipe.inputs.get("void")
        target = None if attack.target is None else read_target(attack.target, self.data, void)
        if isinstance(target, int) and target >= self.data.classes:
            raise ValueError(f"target {target} is not among the {self.data.classes} classes")
        mask = None if attack.mask is None else read_area(Path(attack.mask), self.data)
        if self.data.dense and attack.method.name == "deepfool":
            raise ValueError("the deepfool attack is for classification only")
        return replace(Plan(method=attack.method, target=target, mask=mask), **attack.plan)

    def _identity(self, name: str, attack: Attack) -> dict[str, Any]:
        """All that decides a measurement. Paths are no part of it, so folders may move."""
        settings, plan = self.cells[name], self._plan(attack)
        aim = {"target": plan.target, "mask": plan.mask}
        identity = {
            **{f"starting {key}": value for key, value in self._origin.items()},
            **(asdict(settings) if settings else {}),
            **{
                f"attack {key}": value
                for key, value in (vars(plan) | asdict(attack.method)).items()
            },
            **{f"attack {k}": checksum([v]) for k, v in aim.items() if torch.is_tensor(v)},
            "attack method": attack.method.name,
        }
        return {"identity": json.loads(json.dumps(identity)), "arguments": self.recipe.inputs}

    def _saved(self, name: str, path: str, attack: Attack) -> Entry | None:
        folder = self.out / path / attack.folder
        if not (folder / RESULTS_FILE).exists():
            return None
        found = read_results(folder)
        old, new = (
            {"norm": "linf", "starting norm": "linf"} | found.get("identity", {}),
            self._identity(name, attack)["identity"],
        )
        if differing := [key for key in new if old.get(key) != new[key]]:
            key = differing[0]
            raise FileExistsError(
                f"{folder} was made by another recipe ({key}: {old.get(key)}, not {new[key]}): "
                "choose a new folder, or delete that one"
            )
        return found["models"][0]

    def _is_finished(self, name: str) -> bool:
        paths = (path for path, _ in self._models(name))
        return None not in [
            self._saved(name, p, attack) for p in paths for attack, _ in self._plans
        ]

    def _wait_for_files(self) -> None:
        ranks.sum_over_ranks(torch.zeros(1, device=self.device)).item()

    def _write(self) -> None:
        recipe = self.recipe
        write_results(
            self.out,
            "sweep",
            self.data,
            self.entries,
            arguments=recipe.inputs,
            max_accuracy_loss=recipe.max_accuracy_loss,
            failures=self.failures,
        )
        write_csv(self.out / CSV_FILE, self.data.name, [*self.entries, *self.failures])
