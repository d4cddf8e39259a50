"""A model in an ONNX file, run on the CPU by onnxruntime. It has no gradients."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sat_ext.models.architecture import Architecture, first_line
from sat_ext.models.model import Description

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_CHANNELS = (1, 3, 4)
_TRIAL_SIDE = 64


class OnnxNetwork(nn.Module):
    """Takes and returns [N, C, ...] for any N, whatever layout and batch size the file has.

    A file that takes bytes is given grey levels. Several outputs come as a dict, by their names.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._session = _session(path)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _DTYPES:
            found = ", ".join(f"{each.name} {each.type} {each.shape}" for each in inputs)
            raise ValueError(f"{path} must take one batch of images, but it takes {found}")
        self._input, self._dtype = inputs[0].name, _DTYPES[inputs[0].type]
        self._batch, *shape = (n if isinstance(n, int) and n > 0 else None for n in inputs[0].shape)
        self._channels_last = shape[0] not in _CHANNELS and shape[2] in _CHANNELS
        self.shape = (shape[2], *shape[:2]) if self._channels_last else tuple(shape)
        """The (channels, height, width) of an image, with None for what the file leaves open."""
        scores = set(_DTYPES) - {"tensor(uint8)"}
        self._outputs = [each.name for each in self._session.get_outputs() if each.type in scores]
        if not self._outputs:
            raise ValueError(f"{path} returns no scores: export it with its logits as an output")
        self._sigmoids: list[str] = []
        # Results tell models apart by their state.
        self.register_buffer("digest", _digest(path))

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        if any(n not in (None, m) for n, m in zip(self.shape, x.shape[1:], strict=True)):
            raise ValueError(f"the model takes images of {self.shape}, not {tuple(x.shape[1:])}")
        outputs = {name: scores.to(x) for name, scores in self._run(x).items()}
        outputs |= {name: outputs[name].logit(1e-7) for name in self._sigmoids}
        return outputs if len(outputs) > 1 else outputs[self._outputs[0]]

    def calibrate(self, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """Learn which outputs are one probability, from images wild enough to drive a logit far."""
        wild = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        outputs = self._run(torch.stack([wild * scale for scale in (0, 1, 100, -100)]))
        self._sigmoids = [
            name
            for name, scores in outputs.items()
            if scores.shape[1:2] in ((), (1,)) and 0 <= scores.min() <= scores.max() <= 1
        ]
        return outputs

    def _run(self, x: Tensor) -> dict[str, Tensor]:
        x = x.detach().cpu()
        x = (x * 255).round().clamp(0, 255) if self._dtype == torch.uint8 else x
        x = (x.permute(0, 2, 3, 1) if self._channels_last else x).to(self._dtype)
        size = self._batch or len(x)
        filled = torch.cat([x, x[-1:].expand(-len(x) % size, -1, -1, -1)]).contiguous()
        runs = [
            self._session.run(self._outputs, {self._input: part.numpy()})
            for part in filled.split(size)
        ]
        outputs = {}
        for name, *parts in zip(self._outputs, *runs, strict=True):
            scores = torch.cat([torch.atleast_1d(torch.as_tensor(p)) for p in parts])[: len(x)]
            dense = self._channels_last and scores.ndim == 4
            outputs[name] = scores.permute(0, 3, 1, 2) if dense else scores
        return outputs


def from_onnx(spec: str) -> Architecture:
    network = OnnxNetwork(Path(spec).expanduser())
    channels, height, width = network.shape

    def build(wanted: Description) -> tuple[nn.Module, Description]:
        shape = wanted.channels or 3, *(wanted.size or (_TRIAL_SIDE, _TRIAL_SIDE))
        try:
            outputs: dict[Any, Tensor] = network.calibrate(shape)
        except Exception as error:  # onnxruntime's errors share no other base.
            raise ValueError(f"{spec} fails on images of {shape}: {first_line(error)}") from error
        scores = outputs.popitem()[1] if len(outputs) == 1 else outputs.get(wanted.output)
        classes = None if scores is None else max((*scores.shape[1:2], 2))
        if classes and wanted.classes not in (None, classes):
            raise ValueError(
                f"{spec} has {classes} classes, not {wanted.classes}, and an ONNX model cannot be "
                "trained or given another head"
            )
        return network, replace(wanted, classes=classes or wanted.classes)

    size = (height, width) if height and width else None
    return Architecture(Description(spec, channels=channels, size=size, trained=True), build)


def _session(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    try:
        import onnxruntime
    except ImportError as error:
        raise ValueError(f"{path} needs onnxruntime: pip install 'sat-ext[onnx]'") from error
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Its idle threads would otherwise spin, and take the cores from torch's.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ValueError(f"{path}: not a readable ONNX model: {first_line(error)}") from error


def _digest(path: Path) -> Tensor:
    with path.open("rb") as file:
        return torch.tensor(list(hashlib.file_digest(file, "sha256").digest()), dtype=torch.uint8)
