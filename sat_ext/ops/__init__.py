"""The native ops. docs/ops.md describes them; `reference` defines each in plain PyTorch."""

from sat_ext.ops import reference
from sat_ext.ops.cross_entropy import capped_cross_entropy, capped_cross_entropy_with_grad
from sat_ext.ops.heap import heap_apply, heap_step_, heap_sum, linf_clip_, sign_step_
from sat_ext.ops.l2 import l2_clip_, l2_heap_step_, l2_step_
from sat_ext.ops.library import BuildInfo, build_info

__all__ = [
    "BuildInfo",
    "build_info",
    "capped_cross_entropy",
    "capped_cross_entropy_with_grad",
    "heap_apply",
    "heap_step_",
    "heap_sum",
    "l2_clip_",
    "l2_heap_step_",
    "l2_step_",
    "linf_clip_",
    "reference",
    "sign_step_",
]
