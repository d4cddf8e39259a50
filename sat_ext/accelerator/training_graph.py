"""A training step as one CUDA graph, for as long as that cannot change its result."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sat_ext.accelerator import capture
from sat_ext.accelerator.capture import Replayer, Tensors
from sat_ext.accelerator.fingerprint import Fingerprint

# A graph that is replayed fewer times than this has not paid for its capture.
_WORTHWHILE = 32
_LONGEST_PAUSE = 1024
# An attack inside the graph compares itself with the model only when its Python runs. So a graph
# is made anew after this many replays, which doubles up to the second number.
_FIRST_LIFE, _LONGEST_LIFE = 128, 2048


class TrainingGraph:
    """Calls `step(*tensors)`, which updates the tensors that `state()` lists, exactly once.

    `watched` are the objects whose Python the step runs, such as the model. A graph is captured
    only after a step in which that Python had no effect, and is dropped before the first step at
    which anything that it reads has changed.
    """

    def __init__(
        self,
        step: Callable[..., Tensors],
        state: Callable[[], Iterable[Tensor]],
        *watched: object,
    ) -> None:
        self._step, self._state, self._watched = step, state, watched
        self._replayer = Replayer(self._step, warm_up=0)
        self._fingerprint: Fingerprint | None = None
        self._shapes: Any = None
        self._obstacle: str | None = None
        self._replays = self._setbacks = self._pause = 0
        self._life = _FIRST_LIFE
        self.replayed = False
        """Whether any step has been replayed."""

    @property
    def graphs(self) -> list[Any]:
        return self._replayer.graphs

    @property
    def reason(self) -> str | None:
        """Why the steps are not being replayed, or None if they are."""
        if (obstacle := self._replayer.failure or self._obstacle) or self.replayed:
            return obstacle
        return self._replayer.reason or "there were too few steps"

    def __call__(self, *tensors: Tensor) -> Tensors:
        shapes = [(t.shape, t.stride(), t.dtype) for t in tensors]
        if self._fingerprint is not None and not self._fingerprint.holds():
            self._set_back("the model changes between steps")
        elif self._replays and (shapes != self._shapes or not self.graphs):
            self._set_back(self._obstacle)
        elif self._replays >= self._life:
            self._life = min(2 * self._life, _LONGEST_LIFE)
            self._set_back(None)
        if self._replayer.failure or self._pause:
            self._pause = max(self._pause - 1, 0)
            return self._eagerly(tensors)
        if self._fingerprint is None or shapes != self._shapes:
            self._shapes = shapes
            return self._on_trial(tensors)
        if not self._replays:
            capture.drop_graphs(evict=False)  # Those of earlier attacks would only take up memory.
        self._replays += 1
        results = self._replayer(*tensors)
        self.replayed |= bool(self.graphs)
        return results

    def _on_trial(self, tensors: Tensors) -> Tensors:
        """An eager step that also finds out whether the next may be captured."""
        fingerprint = Fingerprint(*self._watched)
        if fingerprint.obstacle or fingerprint.has_training_hooks:
            self._set_back(fingerprint.obstacle or "the model has hooks")
            return self._eagerly(tensors)
        with capture.warming_up(tensors[0].device), fingerprint.testing():
            results = self._eagerly(tensors)
        if fingerprint.obstacle:
            self._set_back(fingerprint.obstacle)
        else:
            self._fingerprint, self._obstacle = fingerprint, None
        return results

    def _set_back(self, obstacle: str | None) -> None:
        """Try again at once, and then after pauses that grow, since the obstacle may pass."""
        self._setbacks = 1 if self._replays >= _WORTHWHILE else self._setbacks + 1
        self._pause = min(2 ** (self._setbacks - 2), _LONGEST_PAUSE) if self._setbacks > 2 else 0
        self._obstacle, self._fingerprint, self._replays = obstacle, None, 0
        self._replayer.clear()

    def _eagerly(self, tensors: Tensors) -> Tensors:
        """If graphs hold the memory that it needs, take the step back and again without them."""
        if not capture.holding_graphs():
            return self._step(*tensors)
        device, live = tensors[0].device, list(self._state())
        generators = torch.get_rng_state(), torch.cuda.get_rng_state(device)
        saved: list[Tensor] = []
        try:
            saved = [tensor.detach().clone() for tensor in live]
            return self._step(*tensors)
        except RuntimeError as error:
            if not (capture.ran_out(error) and capture.drop_graphs()):
                raise
        for tensor, before in zip(live, saved, strict=False):
            tensor.detach().copy_(before)
        torch.set_rng_state(generators[0])
        torch.cuda.set_rng_state(generators[1], device)
        return self._step(*tensors)
