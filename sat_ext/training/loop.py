"""The one training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sat_ext.data import Loader
from sat_ext.runtime import ranks
from sat_ext.training.checkpoint import Position, RunFolder
from sat_ext.training.settings import Settings
from sat_ext.training.step import Step

CHECKPOINT_SECONDS = 60.0
"""How long training goes on between two checkpoints within an epoch."""
_TRAINING_PER_SAVING = 50
_STEPS_PER_WAIT = 16
# Guessing among a thousand classes has a loss of 7.
_DIVERGED_LOSS = 1e3


class Diverged(ArithmeticError):
    """The loss or the weights left the numbers that training can come back from."""


@dataclass(frozen=True)
class Progress:
    """What a `progress` callback is told."""

    step: int
    """How many steps have been taken, over all epochs."""
    steps: int
    epoch: int
    """The epoch under way or just ended, counted from 1."""
    epochs: int
    loss: float | None
    """The mean loss so far in this epoch; None before its first step."""
    record: dict[str, Any] | None = None
    """The epoch's entry in the history, when it has just ended."""


class Loop:
    """Takes a run from a position to its end, with checkpoints if it has a folder."""

    def __init__(
        self,
        step: Step,
        loader: Loader,
        settings: Settings,
        position: Position,
        folder: RunFolder | None,
        progress: Callable[[Progress], None] | None,
    ) -> None:
        self.step, self.loader, self.settings, self.position = step, loader, settings, position
        self.folder, self.progress = folder, progress
        self.epochs = settings.epochs or 1
        self._saved_at = self._clock = time.monotonic()
        self._saving_took = 0.0

    def run(self, end_epoch: Callable[[int], dict[str, Any]]) -> None:
        """`end_epoch` gets the number of epochs done, and returns scores for the history."""
        position, steps = self.position, len(self.loader)
        for epoch in range(position.step // steps, self.epochs):
            self._train_epoch(epoch)
            self._check_weights()
            record = {
                "epoch": epoch + 1,
                "loss": position.loss_sum / steps,
                "lr": self._rate(position.step - 1),
                **end_epoch(epoch + 1),
                "seconds": round(self._tick(), 3),
            }
            position.history.append(record)
            position.loss_sum = position.seconds = 0.0
            if self.folder:
                self._save(after=0.0, always=epoch + 1 == self.epochs)
                self.folder.save_history(position.history)
            self._tell(epoch, record["loss"], record)

    def _train_epoch(self, epoch: int) -> None:
        position, steps, device = self.position, len(self.loader), self.loader.device
        start = position.step % steps
        self._tell(epoch, position.loss_sum / start if start else None)
        if start == 0:
            seed_generators(device, self.settings.seed, epoch, 1)
            self.step.criterion.start_epoch(epoch)
        self.step.model.train()
        # Reading a loss makes the host wait for a GPU, which then waits for the host.
        window = 1 if device.type == "cpu" else _STEPS_PER_WAIT
        losses: list[Tensor] = []
        for done, (x, y) in enumerate(self.loader.epoch(epoch, start), start + 1):
            seed_generators(device, self.settings.seed, position.step, 2)
            losses.append(self.step(x, y, self._rate(position.step)))
            position.step += 1
            if done % window and done < steps:
                continue
            total = ranks.sum_over_ranks(torch.stack(losses).sum()).item() / ranks.world_size()
            if not total / len(losses) < _DIVERGED_LOSS:
                raise self._diverged(f"the loss is {total / len(losses):.3g}")
            position.loss_sum += total
            losses.clear()
            if done < steps:
                self._save(after=CHECKPOINT_SECONDS)
                self._tell(epoch, position.loss_sum / done)

    def _rate(self, step: int) -> float:
        # At the middle of the step, so that neither the first nor the last has a rate of zero.
        return self.settings.learning_rate((step + 0.5) / len(self.loader))

    def _tick(self) -> float:
        now = time.monotonic()
        self.position.seconds += now - self._clock
        self._clock = now
        return self.position.seconds

    def _save(self, after: float, always: bool = False) -> None:
        """Write a checkpoint `after` seconds from the last, if that takes a small share of them."""
        start = time.monotonic()
        due = start - self._saved_at >= max(after, _TRAINING_PER_SAVING * self._saving_took)
        if self.folder and (due or always):
            self._check_weights()
            self._tick()
            self.folder.save(self.position, self.step.state())
            self._saved_at = time.monotonic()
            self._saving_took = self._saved_at - start

    def _check_weights(self) -> None:
        # Not all buffers, since an attention mask may hold infinities on purpose.
        model = self.step.model
        tensors = [*model.parameters(), *(b for k, b in model.named_buffers() if "running_" in k)]
        if not math.isfinite(torch.nn.utils.get_total_norm(tensors).item()):
            raise self._diverged("the weights are not finite")

    def _diverged(self, sign: str) -> Diverged:
        epoch = (self.position.step - 1) // len(self.loader) + 1
        kept = " in another folder; no checkpoint was overwritten" if self.folder else ""
        advice = f"Try an lr below {self.settings.lr:g}{kept}"
        return Diverged(f"training diverged in epoch {epoch}: {sign}. {advice}")

    def _tell(self, epoch: int, loss: float | None, record: dict[str, Any] | None = None) -> None:
        if self.progress:
            steps = self.epochs * len(self.loader)
            self.progress(Progress(self.position.step, steps, epoch + 1, self.epochs, loss, record))


def seed_generators(device: torch.device, *key: int) -> None:
    """Seed torch from a place in the run, so that a checkpoint needs no generator's state."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
