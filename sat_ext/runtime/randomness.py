"""Telling when a model draws random numbers, and giving it the same ones twice."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")


def random_state(device: torch.device) -> tuple[Any, ...]:
    """A value that changes with every draw from the global generators of Python, NumPy or torch."""
    _, keys, position, *_ = np.random.get_state()
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return random.getstate(), bytes(keys), position, *(s.numpy().tobytes() for s in states)  # type: ignore[arg-type]


class RepeatedDraws:
    """Runs a model so that calls with one key see the same random numbers, if it draws any."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.noticed: bool | None = None
        """Whether the model draws any. The first call shows it."""

    def run(self, key: int, function: Callable[[], T]) -> T:
        if self.noticed is None:
            before, result = random_state(self._device), function()
            self.noticed = random_state(self._device) != before
            if not self.noticed:
                return result
        return self._seeded(key, function) if self.noticed else function()

    def _seeded(self, key: int, function: Callable[[], T]) -> T:
        python, numpy, device = random.getstate(), np.random.get_state(), self._device
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            random.seed(key)
            np.random.seed(key)
            torch.default_generator.manual_seed(key)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(key).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            try:
                return function()
            finally:
                random.setstate(python)
                np.random.set_state(numpy)
