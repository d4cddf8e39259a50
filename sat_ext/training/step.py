"""One update of the weights, and the state that it changes."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sat_ext.accelerator import Execution, Tensors, TrainingGraph
from sat_ext.data import Splits
from sat_ext.defenses import Criterion
from sat_ext.registry import DEFENSES, NORMS
from sat_ext.runtime import ranks
from sat_ext.tasks import Task
from sat_ext.training.probe import Mode, autocast, lay_out
from sat_ext.training.settings import Settings


class Step:
    """`step(x, y, lr)` attacks, learns and returns the loss, without waiting for the device.

    On one GPU all of it replays as one graph, unless that would skip Python that has an effect.
    """

    def __init__(
        self, model: nn.Module, data: Splits, settings: Settings, mode: Mode, task: Task
    ) -> None:
        lay_out(model, mode.layout)
        self.model, self.mode = model, mode
        self._parameters = {k: p for k, p in model.named_parameters() if p.requires_grad}
        self._lr = torch.zeros((), device=next(model.parameters()).device)
        self._optimizer = _optimizer(list(self._parameters.values()), self._lr, settings)
        spread = ranks.world_size() > 1
        if spread:
            model = DistributedDataParallel(model, find_unused_parameters=mode.unused_parameters)
        self.criterion = _criterion(model, data, settings, task).to(self._lr.device)
        # Through a proxy, so that the graph's memory is freed with this object and not at some
        # later collection.
        proxy: Any = weakref.proxy(self)
        update, changed = partial(Step._update, proxy), partial(Step._changed_by_a_pass, proxy)
        self.graph = TrainingGraph(update, changed, self.model, self.criterion)
        obstacles = {
            "fast=False": not settings.fast,
            "graphs need a CUDA device": not self._lr.is_cuda,
            "several ranks train together": spread,
        }
        self._obstacle = next((reason for reason, holds in obstacles.items() if holds), None)

    @property
    def execution(self) -> Execution:
        """Whether the steps are replayed as a CUDA graph, and if not, why."""
        reason = self._obstacle or self.graph.reason
        dtype = torch.bfloat16 if self.mode.bf16 else torch.float32
        reasons = (f"not captured: {reason}",) if reason else ()
        return Execution("original", dtype, not reason, reasons)

    def __call__(self, x: Tensor, y: Tensor, lr: float) -> Tensor:
        self._lr.fill_(lr)
        return (self._update if self._obstacle else self.graph)(x, y)[0]

    def _update(self, x: Tensor, y: Tensor) -> Tensors:
        with torch.enable_grad(), autocast(x.device, self.mode.bf16):
            loss = self.criterion(x.clone(memory_format=self.mode.layout), y)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        if ranks.world_size() > 1:
            _share_buffers(self.model)
        return (loss.detach(),)

    def _changed_by_a_pass(self) -> list[Tensor]:
        """What a step may have changed when memory runs out. The optimiser comes after that."""
        return [*self.model.buffers(), *self.criterion.buffers()]

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the model, the optimiser and the defense."""
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        for name, parameter in self._parameters.items():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{key}"] = value
        return state | {f"defense/{key}": value for key, value in self.criterion.named_buffers()}

    def restore(self, saved: dict[str, Tensor]) -> None:
        """Take up a `state`, before the first step."""
        for path, value in saved.items():
            if path.startswith("optimizer/"):
                name, _, key = path.removeprefix("optimizer/").rpartition("/")
                parameter = self._parameters[name]
                # The fused optimisers need the parameter's layout, which a file does not keep.
                like = value.to(parameter.device) if key == "step" else parameter
                self._optimizer.state[parameter][key] = torch.empty_like(like)
        own = {k.removeprefix("defense/"): v for k, v in saved.items() if k.startswith("defense/")}
        self.criterion.load_state_dict(own, strict=False)  # This gives its buffers their shapes.
        for path, live in self.state().items():
            live.copy_(saved[path])


def _criterion(model: nn.Module, data: Splits, settings: Settings, task: Task) -> Criterion:
    """A defense gets the settings that its constructor names, and `data` or `classes` likewise."""
    kind = DEFENSES[settings.defense]
    offered = vars(settings) | {"data": data.train, "classes": data.classes}
    options = {name: offered[name] for name in kind.arguments() if name in offered}
    if "eps" in options:
        options["threat"] = NORMS[settings.norm](options.pop("eps"))
    common = {"label_smoothing": settings.label_smoothing, "fast": settings.fast}
    return kind(model, task=task, across_ranks=True, **options | common)


def _optimizer(
    parameters: list[nn.Parameter], lr: Tensor, settings: Settings
) -> torch.optim.Optimizer:
    """Fused, because those kernels read the rate from the device."""
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    momentum = settings.momentum
    if settings.optimizer == "adam":
        return torch.optim.AdamW(groups, lr, (momentum, 0.999), fused=True, capturable=lr.is_cuda)
    return torch.optim.SGD(groups, lr, momentum, nesterov=momentum > 0, fused=True)


def _share_buffers(model: nn.Module) -> None:
    """DDP does this only at its next pass, after the adversary or a checkpoint has read them."""
    buffers = [buffer for buffer in model.buffers() if buffer.dtype == torch.float32]
    if buffers:
        flat = ranks.from_first_rank(torch.cat([buffer.flatten() for buffer in buffers]))
        for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(part.view_as(buffer))
