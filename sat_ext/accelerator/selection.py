"""Choosing the fastest way to run a model whose gradient agrees with the model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.accelerator.capture import is_capturing
from sat_ext.accelerator.check import Check, Disagreement
from sat_ext.accelerator.copies import private_copy, with_randomised_weights
from sat_ext.accelerator.fingerprint import Fingerprint
from sat_ext.accelerator.memory import UNMEASURED_CPU_ELEMENTS, pass_elements
from sat_ext.accelerator.networks import Autocast, Frozen, Network, Reader
from sat_ext.runtime.model import placement

# Preparing a model costs several calls, so it stops for one that changes this often in a row.
_MOST_CHANGES = 4
# An untrained deep network can be too chaotic to pass a check that it passes later.
_SECOND_CHANCES = (64, 512, 4096)
# As the weights move, a low precision may stop being enough.
_CALLS_PER_CHECK = 1024


@dataclass(frozen=True)
class Execution:
    """How an attack or a training step ran the model, and why not in a faster way."""

    path: str
    """`frozen`, `autocast` or `original`."""
    dtype: torch.dtype
    graph: bool = False
    """Whether it was replayed as a CUDA graph."""
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        how = f"{self.path} model in {_name(self.dtype)}"
        how += ", as a CUDA graph" * self.graph
        return f"{how} ({'; '.join(self.reasons)})" if self.reasons else how


class Selection:
    """Keeps a `Network` for a model, and makes a new one whenever the model has changed."""

    def __init__(self, model: nn.Module, fast: bool, read: Reader) -> None:
        self.model, self._fast, self._read = model, fast, read
        self.reasons: list[str] = []
        self._input: Any = None
        self._fingerprint: Fingerprint | None = None
        self._network: Network
        self._calls = self._changes = 0
        self._disagreed = self._check_next = False

    def network(self, x: Tensor) -> Network:
        """The network for the model as it is now. Call it inside `evaluating`."""
        kind = x.device, x.dtype, x.ndim, x.shape[1], placement(self.model, x)[1]
        same = kind == self._input and (self._fingerprint is None or self._fingerprint.holds())
        self._calls += 1
        self._changes = 0 if same else self._changes + 1
        if self._changes > _MOST_CHANGES:
            self._network = self._original(x, "the model changes between all calls")
            self._disagreed = self._check_next = True  # It is tried again as soon as it settles.
        elif not same or self._is_outdated(x):
            self._disagreed = False
            self._network = self._choose(x) if self._fast else self._original(x, "fast=False")
        else:
            return self._network
        # Only now, since some models fill a cache when they first run.
        self._input, self._fingerprint = kind, Fingerprint(self.model) if self._fast else None
        return self._network

    def _is_outdated(self, x: Tensor) -> bool:
        """Whether it is time for another check, and that calls for another choice."""
        # A caller's graph replays it unseen, so the first call after a capture checks again.
        asked, self._check_next = self._check_next, is_capturing(x)
        if is_capturing(x):
            return False
        network, early = self._network, self._calls in _SECOND_CHANCES
        if self._disagreed:
            return asked or early
        due = asked or self._calls % _CALLS_PER_CHECK == 0 or (early and network.scale is not None)
        if not due or network.path == "original":
            return False
        elements = network.chunk_elements
        try:
            Check(self.model, self._read, _pair(x)).require(network, network.dtype)
        except Exception:  # Choosing anew finds the reason again.
            return True
        network.chunk_elements = elements
        return False

    def _original(self, x: Tensor, *reasons: str) -> Network:
        self.reasons = list(reasons)
        network = Network(self.model, self._read, placement(self.model, x)[1])
        network.chunk_elements = UNMEASURED_CPU_ELEMENTS if x.is_cpu else None
        return network

    def _choose(self, x: Tensor) -> Network:
        if obstacle := Fingerprint(self.model).obstacle:
            return self._original(x, obstacle)
        if placement(self.model, x)[1] != torch.float32 or x.dtype == torch.float64:
            return self._original(x, "the model is not in float32")
        if x.device.type not in ("cpu", "cuda"):
            return self._original(x, f"there is no fast path for {x.device.type}")
        try:
            checks = [check := Check(self.model, self._read, _pair(x))]
            randomised = None if check.obstacle else with_randomised_weights(self.model)
            if randomised is not None:
                checks.insert(0, Check(randomised, self._read, check.x))
        except Exception as error:
            # A fault of the model's own will be raised again when it runs.
            network = self._original(x, f"the model fails on two images: {_brief(error)}")
            network.chunk_elements = None  # It may take batches of one size only.
            return network

        self.reasons = [check.obstacle] if check.obstacle else []
        if check.obstacle or (faster := self._first_to_pass(checks)) is None:
            network = self._original(x, *self.reasons)
        else:
            self._reduce_precision(network := faster, check)
        if x.is_cuda or network.path != "original":
            network.chunk_elements = pass_elements(check.x, check.activations, network.dtype)
        return network

    def _first_to_pass(self, checks: list[Check]) -> Network | None:
        """The fastest network that passes all checks, built for the last one's model."""
        candidates: dict[str, Callable[[nn.Module, Reader], Network]] = {
            "not frozen": partial(Frozen, x=checks[0].x),
            "not channels-last": partial(Autocast, layout=torch.channels_last),
            "not under autocast": partial(Autocast, layout=torch.contiguous_format),
        }
        for failure, build in candidates.items():
            try:
                for check in checks:
                    network = build(private_copy(check.model), self._read)
                    check.require(network, torch.float32)
                return network
            except Exception as error:  # Anything may go wrong in someone else's `forward`.
                self._note(failure, error)
                if self._disagreed:
                    break  # The model does something that we do not understand.
        return None

    def _reduce_precision(self, network: Network, check: Check) -> None:
        if (dtype := fast_dtype(check.x.device)) == torch.float32:
            self.reasons.append("the device has no fast 16-bit arithmetic")
            return
        try:
            check.require(network, dtype)
        except Exception as error:
            self._note(f"not in {_name(dtype)}", error)
            network.dtype, network.scale = torch.float32, None

    def _note(self, failure: str, error: Exception) -> None:
        self.reasons.append(f"{failure}: {_brief(error)}")
        self._disagreed = isinstance(error, Disagreement)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def fast_dtype(device: torch.device) -> torch.dtype:
    """The precision in which the device multiplies matrices fastest."""
    if has_fast_bfloat16(device):
        return torch.bfloat16
    tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7
    return torch.float16 if tensor_cores else torch.float32


def _pair(x: Tensor) -> Tensor:
    """Two images that differ, even if the batch has only one."""
    return torch.cat([x[:1], x[-1:].flip(-1)]).float().contiguous()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160] or type(error).__name__
