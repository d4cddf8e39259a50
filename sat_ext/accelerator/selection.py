"""Choosing the fastest way to run a model whose gradient agrees with the model's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.accelerator.capture import is_capturing
from sat_ext.accelerator.check import Check, Disagreement
from sat_ext.accelerator.chunks import plan_chunks
from sat_ext.accelerator.copies import awakened, private_copy
from sat_ext.accelerator.fingerprint import Fingerprint, has_hooks
from sat_ext.accelerator.networks import Autocast, Frozen, Network, Reader
from sat_ext.runtime.model import placement
from sat_ext.tasks.logits import logits_of

_RESTLESS_CALLS = 4
# An untrained deep network can be too chaotic to pass a check that it passes later.
_SECOND_CHANCES = (64, 512, 4096)


@dataclass(frozen=True)
class Execution:
    """How an attack ran the model, and why not in a faster way."""

    path: str
    """`frozen`, `autocast` or `original`."""
    dtype: torch.dtype
    graph: bool = False
    """Whether it was replayed as a CUDA graph."""
    reasons: tuple[str, ...] = ()

    def __str__(self) -> str:
        how = f"{self.path} model in {str(self.dtype).removeprefix('torch.')}"
        how += ", as a CUDA graph" * self.graph
        return f"{how} ({'; '.join(self.reasons)})" if self.reasons else how


class Selection:
    """Keeps a `Network` for a model, and makes a new one whenever the model has changed."""

    def __init__(self, model: nn.Module, fast: bool, read: Reader = logits_of) -> None:
        self.model, self._read = model, read
        self.reasons: list[str] = []
        self._fast = fast
        self._key: Any = None
        self._network: Network | None = None
        self._calls = self._changes = 0
        self._disagreed = False

    def network(self, x: Tensor) -> Network:
        """Call it inside `evaluating`."""
        if not self._fast:
            return self._original(x, "fast=False")
        key = self._key_for(x)
        self._changes = 0 if key == self._key else self._changes + 1
        if self._changes > _RESTLESS_CALLS:
            self._key, self._network = key, None
            return self._original(x, "the model changes between all calls")
        self._calls += 1
        again = self._disagreed and self._calls in _SECOND_CHANCES and not is_capturing(x)
        if self._changes or self._network is None or again:
            self._disagreed = False
            self._network = self._choose(x)
            self._key = self._key_for(x)  # Some models fill a cache when they first run.
        return self._network

    def _key_for(self, x: Tensor) -> Any:
        return x.device, x.dtype, x.ndim, x.shape[1], Fingerprint.of(self.model)

    def _original(self, x: Tensor, *reasons: str) -> Network:
        self.reasons = list(reasons)
        return Network(self.model, self._read, placement(self.model, x)[1])

    def _choose(self, x: Tensor) -> Network:
        if has_hooks(self.model):
            return self._original(x, "the model has hooks")
        if placement(self.model, x)[1] != torch.float32 or x.dtype == torch.float64:
            return self._original(x, "the model is not in float32")
        if x.device.type not in ("cpu", "cuda"):
            return self._original(x, f"there is no fast path for {x.device.type}")
        pair = torch.cat([x[:1], x[-1:].flip(-1)]).float().contiguous()
        try:
            check = Check(self.model, self._read, pair)
            if check.obstacle:
                return self._original(x, check.obstacle)
            awake = awakened(self.model)
            checks = [check] if awake is None else [Check(awake, self._read, pair), check]
        except Exception as error:
            # A fault of the model's own will be raised again when it runs.
            return self._original(x, f"the model fails on two images: {_brief(error)}")

        self.reasons = []
        if (network := self._first_to_pass(checks)) is None:
            return self._original(x, *self.reasons)
        self._reduce_precision(network, check)
        chunks = plan_chunks(pair, check.activations, network.dtype) if x.is_cpu else None
        network.chunk_elements = chunks
        return network

    def _first_to_pass(self, checks: list[Check]) -> Network | None:
        """Built for the model of the last check."""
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
        if not has_fast_bfloat16(check.x.device):
            self.reasons.append("the device has no bfloat16 arithmetic")
            return
        try:
            check.require(network, torch.bfloat16)
        except Exception as error:
            self._note("not in bfloat16", error)
            network.dtype = torch.float32

    def _note(self, failure: str, error: Exception) -> None:
        self.reasons.append(f"{failure}: {_brief(error)}")
        self._disagreed = isinstance(error, Disagreement)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160] or type(error).__name__
