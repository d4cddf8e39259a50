"""Running a recipe: each cell is a training run's folder, with a subfolder for each attack."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from sat_ext.evaluation.assessment import Plan, assess
from sat_ext.evaluation.inputs import read_plan
from sat_ext.evaluation.outputs import holding, run_of
from sat_ext.models import Description, Model, load_model
from sat_ext.records.folder import require_ours
from sat_ext.records.record import difference
from sat_ext.records.results import RESULTS_FILE, Entry, Failure, Run
from sat_ext.records.tensors import checksum
from sat_ext.runtime import ranks
from sat_ext.sweep.cells import distinct_cells
from sat_ext.sweep.recipe import Attack, Recipe
from sat_ext.sweep.table import CSV_FILE, write_csv
from sat_ext.training.checkpoint import identify
from sat_ext.training.inputs import load_for_training
from sat_ext.training.loop import Diverged, Progress
from sat_ext.training.run import train
from sat_ext.training.settings import Settings

PRETRAINED = "pretrained"
Training = Callable[[Progress], None] | None


class Sweep:
    """Making one loads the data and the model and checks all the rest, but writes nothing.

    Under `torch.distributed` every rank makes the same calls, and all must see the same `out`.
    """

    def __init__(
        self, recipe: Recipe, out: str | os.PathLike[str], device: torch.device | str = "cpu"
    ) -> None:
        self.recipe, self.out, self.device = recipe, Path(out), torch.device(device)
        require_ours(self.out, "sweep")
        seed = recipe.pretrain.seed if recipe.pretrain else 0
        self.start, self._about, self.data = load_for_training(
            **recipe.inputs, seed=seed, resuming=out
        )
        if not (recipe.pretrain or self._about.trained):
            raise ValueError(
                f"{recipe.inputs['model']} is not trained for these classes: "
                "name a trained run's folder as the model, or add a [pretrain] table"
            )
        self.cells: dict[str, Settings | None] = {PRETRAINED: recipe.pretrain}
        """The starting model first, whose settings are None unless the sweep trains it."""
        self.cells |= distinct_cells(recipe.grid, self.data)
        self.failures: list[Failure] = []
        """The cells that failed in the last call of `run`."""
        self._plans = [(attack, self._plan(attack)) for attack in recipe.attacks]
        origin = identify(self.start, self.data, recipe.pretrain or Settings())
        origin["normalisation"] = checksum(self.start.normalize.buffers())
        self._origin = {f"starting {key}": value for key, value in origin.items()}
        self.finished = [name for name in self.cells if self._is_finished(name)]
        self._earlier()

    def run(
        self, progress: Training = None
    ) -> Iterator[tuple[str, list[dict[str, Any]] | Exception]]:
        """Yield each cell's name with its entries, or with the error that it failed with.

        `progress` is that of `train`. After each cell the results and the CSV are up to date.
        """
        with holding(self.out, "sweep"):
            (rows, failed), self.failures = self._earlier(), []
            for name in self.cells:
                outcome: list[dict[str, Any]] | Exception
                failed.pop(name, None)
                try:
                    entries = self._cell(name, progress)
                    rows |= {entry.folder: entry for entry in entries}
                    outcome = [entry.to_json() for entry in entries]
                except Exception as error:
                    # Only divergence strikes all ranks at once; otherwise the others would hang.
                    alone = ranks.world_size() > 1 and not isinstance(error, Diverged)
                    if name == PRETRAINED or alone:
                        raise
                    failed[name] = Failure(name=name, error=str(error) or type(error).__name__)
                    self.failures.append(failed[name])
                    outcome = error.with_traceback(None)  # Its frames hold the cell's GPU memory.
                if ranks.rank() == 0:
                    self._write(list(rows.values()), list(failed.values()))
                yield name, outcome

    def _earlier(self) -> tuple[dict[str, Entry], dict[str, Failure]]:
        """The rows that are there, of whichever recipe. All must have had this start and data."""
        if not (self.out / RESULTS_FILE).exists():
            return {}, {}
        run = Run.load(self.out)
        rows = {e.folder: e for e in run.models if self._saved(e.folder, self._origin)}
        return rows, {failure.name: failure for failure in run.failures}

    def _cell(self, name: str, progress: Training) -> list[Entry]:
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
                progress=progress,
            )
            self._wait_for_files()
        entries = []
        for path, epochs in self._models(name):
            for attack, plan in self._plans:
                folder, identity = f"{path}/{attack.folder}", self._identity(name, plan)
                if (entry := self._saved(folder, identity)) is None:
                    model, out = self._model(path)[0].to(self.device), self.out / folder
                    found = assess(model, self.data, plan, out=out)
                    known = trained | {"history": trained["history"][:epochs]} if trained else {}
                    entry = Entry.parse(known | found.to_json())
                    entry = entry.but(name=path, baseline=name == PRETRAINED)
                    if ranks.rank() == 0:
                        self._run("evaluate", [entry], identity=identity).save(out)
                entries.append(entry.but(folder=folder))
        return entries

    def _models(self, name: str) -> list[tuple[str, int | None]]:
        """Each one's folder and epochs. Every round of a fixed pool is a point of its own."""
        settings, rounds = self.cells[name], []
        if name != PRETRAINED and settings and settings.round_epochs:
            ends = range(settings.round_epochs, settings.epochs or 0, settings.round_epochs)
            rounds = [(f"{name}/round-{number}", end) for number, end in enumerate(ends, 1)]
        return [*rounds, (name, None)]

    def _model(self, path: str | None) -> tuple[Model, Description]:
        """A copy of the one in a cell's folder, or for None of the one that the recipe names."""
        if path is None or (path == PRETRAINED and self.recipe.pretrain is None):
            return copy.deepcopy(self.start), self._about
        return load_model(self._about.spec, self.out / path)

    def _plan(self, attack: Attack) -> Plan:
        if self.data.dense and attack.method.needs_classifier:
            raise ValueError(f"the {attack.method.name} attack is for classification only")
        given = attack.table.model_dump(exclude={"options", "budget"}, exclude_none=True)
        given |= {"method": attack.method, "norm": attack.norm}
        return read_plan(self.data, **given)

    def _identity(self, name: str, plan: Plan) -> dict[str, Any]:
        """All that decides a measurement. Paths are no part of it, so folders may move."""
        settings = self.cells[name]
        return self._origin | (asdict(settings) if settings else {}) | plan.identity(self.data)

    def _saved(self, folder: str, identity: dict[str, Any]) -> Entry | None:
        if not (self.out / folder / RESULTS_FILE).exists():
            return None
        found = Run.load(self.out / folder)
        if other := difference(found.identity, identity):
            raise FileExistsError(
                f"{self.out / folder} was made by another recipe ({other}): "
                "choose a new folder, or delete that one"
            )
        return found.models[0]

    def _is_finished(self, name: str) -> bool:
        return None not in [
            self._saved(f"{path}/{attack.folder}", self._identity(name, plan))
            for path, _ in self._models(name)
            for attack, plan in self._plans
        ]

    def _wait_for_files(self) -> None:
        ranks.sum_over_ranks(torch.zeros(1, device=self.device)).item()

    def _run(self, command: str, entries: list[Entry], **more: Any) -> Run:
        return run_of(command, self.data, entries, arguments=self.recipe.inputs, **more)

    def _write(self, entries: list[Entry], failures: list[Failure]) -> None:
        loss = self.recipe.max_accuracy_loss
        run = self._run("sweep", entries, max_accuracy_loss=loss, failures=failures)
        run.save(self.out)
        write_csv(self.out / CSV_FILE, run)
