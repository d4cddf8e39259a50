"""Input gradients through recurrent layers, whose backward pass cuDNN refuses in eval mode."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def differentiable_rnns(model: nn.Module) -> Callable[[], AbstractContextManager[Any]]:
    """Makes the context that the model's forward pass on a GPU needs."""
    if not any("weight_hh_l" in name for name, _ in model.named_parameters()):
        return nullcontext
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
    return _without_cudnn if scripted else _TrainingWithoutDropout


class _TrainingWithoutDropout(TorchFunctionMode):
    """That computes the same as eval mode, and keeps what the backward pass needs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").partition(".")[0] in _RECURRENT:
            # The arguments are (..., dropout, train, ...), after one more for a packed sequence.
            train = 6 if isinstance(args[3], bool) else 7
            if not args[train]:
                args = (*args[: train - 1], 0.0, True, *args[train + 1 :])
        return func(*args, **kwargs or {})


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """TorchScript's calls cannot be intercepted."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
