"""The shapes that are timed."""

from dataclasses import dataclass
from itertools import product

import torch

CIFAR, IMAGENET, CITYSCAPES = (128, 3, 32, 32), (128, 3, 224, 224), (5, 3, 512, 1024)

# (kind, shape, sharedness). The awkward ones have odd rows and a short last heap, or one channel.
BATCHES = [
    *(("cifar", CIFAR, s) for s in (1, 64, 128)),
    *(("large", IMAGENET, s) for s in (1, 32, 128)),
    *(("large", CITYSCAPES, s) for s in (1, 5)),
    ("awkward", (13, 3, 299, 299), 4),
    ("awkward", (100, 1, 28, 28), 64),
]
STEM_ACTIVATIONS = ("large", (32, 64, 112, 112), 32)
LOGITS = [
    ("large", (5, 19, 512, 1024)),
    ("cifar", (128, 10)),
    ("awkward", (128, 1000)),
    ("awkward", (3, 21, 129, 129)),
]


@dataclass(frozen=True)
class Case:
    op: str
    kind: str
    shape: tuple[int, ...]
    sharedness: int
    dtype: str
    layout: str

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        return f"{self.op} {shape} s={self.sharedness} {self.dtype} {self.layout}"

    @property
    def heaps(self) -> int:
        return -(-self.shape[0] // self.sharedness)

    def empty(self, device: torch.device, *, per_heap: bool = False) -> torch.Tensor:
        """A batch, or with `per_heap` an fp32 tensor with a row for each heap."""
        shape = (self.heaps, *self.shape[1:]) if per_heap else self.shape
        dtype = torch.bfloat16 if self.dtype == "bf16" and not per_heap else torch.float32
        layout = torch.channels_last if self.layout == "nhwc" else torch.contiguous_format
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)


def all_cases() -> list[Case]:
    """The most telling first, in case a run is cut short."""
    whole = [(kind, shape, 1) for kind, shape, s in BATCHES if s == 1 or kind == "awkward"]
    logits = [(kind, shape, 1) for kind, shape in LOGITS]
    shapes = {
        "heap_step_": BATCHES,
        "l2_heap_step_": BATCHES,
        "loss_with_grad": logits,
        "heap_sum": [*BATCHES, STEM_ACTIVATIONS],
        "heap_apply": BATCHES,
        "sign_step_": whole,
        "linf_clip_": whole,
        "l2_step_": whole,
        "l2_clip_": whole,
        "loss": logits,
    }
    return [
        Case(op, kind, shape, sharedness, dtype, layout)
        for op, rows in shapes.items()
        for (kind, shape, sharedness), dtype, layout in product(
            rows, ("fp32", "bf16"), ("nchw", "nhwc")
        )
        # Leaves out what would repeat another case: the perturbation is always fp32.
        if not (layout == "nhwc" and (len(shape) == 2 or shape[1] == 1))
        and not (op.endswith("clip_") and dtype == "bf16")
    ]
