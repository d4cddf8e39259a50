"""Comparing an accelerated model with the model's own output and gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sat_ext.accelerator import float16
from sat_ext.accelerator.fingerprint import Fingerprint
from sat_ext.accelerator.networks import Network, Reader

# Relative errors. In fp32 only a few flipped ReLUs separate a right rewrite from the original.
# In bf16 a right gradient has about 93% of its signs right, so that only catches a collapse.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.35, torch.bfloat16: 0.7}
# In float16, other images may have gradients this many times larger than those of the check.
_HEADROOM = 2**8
_COMPARED = ("output", "output", "gradient")


class Disagreement(Exception):
    """The accelerated model ran, but its result is not the model's own."""


class Check:
    """The model's own output on a few images, and its gradient along a random direction."""

    def __init__(self, model: nn.Module, read: Reader, x: Tensor) -> None:
        self.model, self.x = model, x
        self.activations: list[int] = []
        """The elements of each tensor that the model keeps for its backward pass."""
        self.obstacle: str | None = None
        """Why only the model itself will do, if that is so."""
        self._direction: Tensor | None = None
        self._saturates = False
        for _ in range(2):  # The first run may fill a cache.
            fingerprint, before = Fingerprint(model), _state_on_device(model, x)
            with fingerprint.testing(), self._counting_activations():
                self._expected = self._run(Network(model, read, torch.float32))
            after = _state_on_device(model, x)
            changes = [reason for reason in before if after[reason] != before[reason]]
            self.obstacle = fingerprint.obstacle or next(iter(changes), None)
            if self.obstacle is None:
                break

    def require(self, network: Network, dtype: torch.dtype) -> None:
        """Set the network to `dtype`, and raise `Disagreement` if it is not right in that."""
        # One image at a time, which also shows that the images do not affect each other.
        network.dtype, network.chunk_elements = dtype, 1
        if dtype == torch.float16:
            self._find_scale(network)
        results = zip(_COMPARED, self._run(network), self._expected, strict=True)
        for name, found, expected in results:
            error, size = _norms(found - expected), _norms(expected)
            if not (error <= _TOLERANCES[dtype] * size).all():
                share = (error / size).max()
                raise Disagreement(f"its {name} differed from the model's own by {share:.0%}")

    def _find_scale(self, network: Network) -> None:
        """Set the largest scale at which the gradient does not overflow, less the headroom."""
        if self._saturates:
            raise TypeError("it ends in a function, such as softmax, whose gradient would vanish")
        if network.scale is None:  # Later it changes in place, since graphs read it.
            network.scale = self.x.new_ones(())
        for power in range(15, -8, -2):
            network.scale.fill_(2.0**power)
            if self._run(network)[-1].isfinite().all():
                break
        network.scale /= _HEADROOM

    def _run(self, network: Network) -> tuple[Tensor, Tensor, Tensor]:
        """The output as one row an image, the same less each row's mean, and the gradient."""
        rows = []

        def objective(output: Any, images: Tensor) -> tuple[Tensor, Tensor]:
            tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
            tensors = [t for t in tensors if t.is_floating_point() and t.ndim]
            values = torch.cat([t.reshape(len(images), -1).float() for t in tensors], 1)
            if self._direction is None:
                self._saturates = float16.saturates(output)
                # A generator of its own leaves the user's seed alone.
                seeded = torch.Generator().manual_seed(0)
                direction = torch.randn(values.shape, generator=seeded, device="cpu")
                self._direction = direction.to(values)
            rows.append(values.detach())
            return values, self._direction[images]

        images = torch.arange(len(self.x), device=self.x.device)
        with without_tf32(), network.ready():
            grad, _ = network.gradient(self.x, (images,), objective)
        values = torch.cat(rows)
        # A large offset would hide the loss of the differences, which are what decides.
        return values, values - values.mean(1, keepdim=True), grad

    @contextmanager
    def _counting_activations(self) -> Iterator[None]:
        sizes = {}

        def count(tensor: Tensor) -> Tensor:
            # The weights and their transposes do not grow with the batch.
            if tensor.grad_fn is not None and not isinstance(tensor._base, nn.Parameter):
                sizes[tensor.data_ptr()] = tensor.numel()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            yield
        self.activations = list(sizes.values())


def _state_on_device(model: nn.Module, x: Tensor) -> dict[str, Any]:
    """State that a fingerprint leaves out, keyed by what a change in it says about the model."""
    generator = torch.cuda.get_rng_state(x.device).tolist() if x.is_cuda else None
    return {
        "the model draws random numbers": generator,
        "the model changes itself when it runs": [buffer._version for buffer in model.buffers()],
    }


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows.flatten(1), dim=1, dtype=torch.float64)


@contextmanager
def without_tf32() -> Iterator[None]:
    cudnn: Any = torch.backends.cudnn
    # A level that inherits its precision stops doing so once it is set, even to its old value.
    # So parents go first, and only those that have a value of their own are touched.
    levels: list[Any] = [torch.backends, cudnn, cudnn.conv, torch.backends.cuda.matmul]
    with ExitStack() as undo:
        for level in levels:
            if level.fp32_precision != "ieee":
                undo.callback(setattr, level, "fp32_precision", level.fp32_precision)
                level.fp32_precision = "ieee"
        yield
