"""Choosing the fastest way to run a model whose gradient agrees with the model's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.runtime.fingerprint import fingerprint, has_hooks
from sat_ext.runtime.model import placement
from sat_ext.runtime.networks import Autocast, Frozen, Network, private_copy

# In fp32 only a few flipped ReLUs separate a right rewrite from the original.
_EXACT = 0.02
# In bf16 a right gradient has about 93% of its signs right. This only catches a collapse.
_REDUCED = 0.7
# What a CPU pass keeps for its backward pass should stay in the last-level cache.
_CHUNK_BYTES = 64 << 20
_RESTLESS_CALLS = 4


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


class Surrogate:
    """Keeps a `Network` for a model, and makes a new one whenever the model has changed."""

    def __init__(self, model: nn.Module, fast: bool) -> None:
        self.model = model
        self.reasons: list[str] = []
        self._fast = fast
        self._key: Any = None
        self._network: Network | None = None
        self._changes = 0

    def network(self, x: Tensor) -> Network:
        """Call it inside `evaluating`."""
        dtype = placement(self.model, x)[1]
        if not self._fast:
            return self._original(dtype, "fast=False")
        key = self._key_for(x)
        self._changes = 0 if key == self._key else self._changes + 1
        if self._changes > _RESTLESS_CALLS:
            self._key, self._network = key, None
            return self._original(dtype, "the model changes between all calls")
        if self._changes or self._network is None:
            self._network = None  # Frees the old weights before the new ones are made.
            self._network = self._choose(x, dtype)
            self._key = self._key_for(x)  # Some models fill a cache when they first run.
        return self._network

    def _key_for(self, x: Tensor) -> Any:
        return x.device, x.dtype, x.ndim, x.shape[1], fingerprint(self.model)

    def _original(self, dtype: torch.dtype, reason: str) -> Network:
        self.reasons = [reason]
        return Network(self.model, dtype)

    def _choose(self, x: Tensor, dtype: torch.dtype) -> Network:
        if has_hooks(self.model):
            return self._original(dtype, "the model has hooks")
        if dtype != torch.float32 or x.dtype == torch.float64:
            return self._original(dtype, "the model is not in float32")
        if x.device.type not in ("cpu", "cuda"):
            return self._original(dtype, f"there is no fast path for {x.device.type}")
        try:
            check = _Check(self.model, torch.cat([x[:1], x[-1:].flip(-1)]).float())
        except Exception as error:
            # A fault of the model's own will be raised again when it runs.
            return self._original(dtype, f"the model fails on two images: {_brief(error)}")
        if check.keeps_state:
            return self._original(dtype, "the model changes itself when it runs")

        self.reasons = []
        candidates: dict[str, Callable[[nn.Module], Network]] = {
            "not frozen": lambda copy: Frozen(copy, check.x),
            "not channels-last": lambda copy: Autocast(copy, torch.channels_last),
            "not under autocast": lambda copy: Autocast(copy, torch.contiguous_format),
        }
        for failure, build in candidates.items():
            try:
                network = build(private_copy(self.model))
                check.require(network, torch.float32, _EXACT)
                self._reduce_precision(network, check)
                return network
            except Exception as error:  # Anything may go wrong in someone else's `forward`.
                self.reasons.append(f"{failure}: {_brief(error)}")
                if isinstance(error, _Disagreement):
                    break
        return Network(self.model, dtype)

    def _reduce_precision(self, network: Network, check: "_Check") -> None:
        device = check.x.device
        try:
            if has_fast_bfloat16(device):
                check.require(network, torch.bfloat16, _REDUCED)
            else:
                self.reasons.append("the device has no bfloat16 arithmetic")
        except Exception as error:
            self.reasons.append(f"not in bfloat16: {_brief(error)}")
            network.dtype = torch.float32
        network.chunk_elements = None
        if device.type == "cpu":
            weights = sum(p.numel() for p in self.model.parameters()) * network.dtype.itemsize
            # Every chunk reads all the weights, so a large model needs larger chunks.
            images = max(_CHUNK_BYTES, weights) / max(check.kept_bytes, 1)
            network.chunk_elements = int(images * check.x[0].numel())


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class _Disagreement(Exception):
    pass


class _Check:
    """The model's own logits and gradient on two images, to hold a candidate against."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.x = x
        self.kept_bytes = 0
        """What the last candidate kept of one image for its backward pass."""
        self._direction: Tensor | None = None
        original = Network(model, torch.float32)
        before = fingerprint(model)
        self._expected = self._run(original)
        self.keeps_state = False
        if (after := fingerprint(model)) != before:
            self._run(original)
            self.keeps_state = fingerprint(model) != after

    def require(self, network: Network, dtype: torch.dtype, tolerance: float) -> None:
        # One image at a time, which also shows that the images do not affect each other.
        network.dtype, network.chunk_elements = dtype, 1
        network.refresh()
        for name, found, expected in zip(
            ("logits", "gradient"), self._run(network), self._expected, strict=True
        ):
            found, expected = found.flatten(1).double(), expected.flatten(1).double()
            error, size = (found - expected).norm(dim=1), expected.norm(dim=1)
            if not (error <= tolerance * size).all():
                share = (error / size).max()
                raise _Disagreement(f"its {name} differed from the model's own by {share:.0%}")

    def _run(self, network: Network) -> tuple[Tensor, Tensor]:
        logits, kept = [], {}

        def pull(output: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
            if self._direction is None:  # A generator of its own leaves the user's seed alone.
                generator = torch.Generator().manual_seed(0)
                self._direction = torch.randn(output.shape, generator=generator).to(output.device)
            values = output.detach().float()
            logits.append(values - values.mean(1, keepdim=True))
            self.kept_bytes = sum(kept.values())
            kept.clear()
            return output, self._direction[images].to(output.dtype)

        def keep(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                kept[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        images = torch.arange(2, device=self.x.device)
        with _without_tf32(), torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            grad, _ = network.gradient(self.x, (images,), pull)
        return torch.cat(logits), grad


@contextmanager
def _without_tf32() -> Iterator[None]:
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous


def _brief(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160] or type(error).__name__
