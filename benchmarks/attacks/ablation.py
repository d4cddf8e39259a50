"""The fast path with one part taken out at a time."""

from contextlib import nullcontext
from unittest.mock import patch

import torch

from sat_ext.accelerator import capture, networks, selection
from sat_ext.accelerator.frozen import layers, rewrite


def _refuse(*_, **__):
    raise TypeError("turned off")


def _relu_backward(output, grad, other=None):
    return torch.ops.aten.threshold_backward(grad if other is None else grad + other, output, 0)


def _without_layer_kernels():
    return (
        patch.object(layers.kernels, "relu_backward", _relu_backward),
        patch.object(rewrite, "pooling_of", lambda node: None),
        patch.object(rewrite._Rewriter, "_fuse_norms", lambda self: None),
    )


def _without_early_sum():
    chunking = networks.Network._chunking
    return (patch.object(networks.Network, "_chunking", lambda self, x, _: chunking(self, x, 1)),)


def _without_skipping():
    def all_rows(self, rows, *arguments):
        return self.gradient(*arguments)[0]

    return (
        patch.object(networks, "_LIVE_SHARE", 0),
        patch.object(networks.Network, "gradient_of", all_rows),
    )


PARTS = {
    "ours": lambda: (nullcontext(),),
    "no bfloat16": lambda: (patch.object(selection, "fast_dtype", lambda device: torch.float32),),
    "no frozen model": lambda: (patch.object(selection, "Frozen", _refuse),),
    "no layer kernels": _without_layer_kernels,
    "no early heap sum": _without_early_sum,
    "no skipping past the cap": _without_skipping,
    "no chunks": lambda: (patch.object(selection, "pass_elements", lambda *_: None),),
    "no graph": lambda: (patch.object(capture, "_can_capture", lambda x: False),),
}
"""By name, the patches under which an adversary is made and run."""
