"""A universal perturbation: applying it, saving it and loading it."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sat_ext.accelerator import Execution
from sat_ext.files import write_file
from sat_ext.runtime.pixels import PixelSpace, delta_dtype

FORMAT = "sat_ext.perturbation"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Perturbation:
    """One change of the pixels, for every image. Call it on images, or use it as a transform."""

    delta: Tensor = field(repr=False)
    """[C, H, W], in pixel units."""
    eps: float
    """No element of `delta` is larger."""
    space: PixelSpace = field(default_factory=PixelSpace)
    """What the tensors that it is applied to hold."""
    target: Tensor | None = field(default=None, repr=False)
    """The class or the scene that it aims at."""
    mask: Tensor | None = field(default=None, repr=False, kw_only=True)
    """Shaped like `delta`: the share of `eps` that each element was allowed."""
    fitted_on: Tensor | None = field(default=None, repr=False, kw_only=True)
    """The `digests` of the images that it was fitted or chosen on."""
    method: str = ""
    scores: dict[str, Any] = field(default_factory=dict, repr=False)
    """On held-out data, if it has been scored."""
    reliable: bool = True
    """False if the attack got no help from the model's gradients: a stronger one may exist."""
    notes: tuple[str, ...] = ()
    evaluations: int = 0
    """The input gradients spent on it, one an image."""
    execution: Execution | None = field(default=None, repr=False)
    """How the attack ran the model. It is not saved."""

    def __call__(self, images: Any, *rest: Any) -> Any:
        """Perturb a batch or one image: floats in its `space`, uint8, or a PIL image.

        The result has the same type, and is within `eps`. Further arguments, such as the labels
        in a torchvision pipeline, are passed through.
        """
        if rest:
            return (self(images), *rest)
        if not isinstance(images, Tensor):
            return self._on_picture(images)
        if (
            images.shape[-self.delta.ndim :] != self.delta.shape
            or images.ndim > self.delta.ndim + 1
        ):
            raise ValueError(
                f"a perturbation of shape {list(self.delta.shape)} "
                f"does not fit images of {list(images.shape)}"
            )
        if images.dtype == torch.uint8:
            return self._on_bytes(images)
        x = images.as_subclass(Tensor).reshape(-1, *self.delta.shape)
        self.space.check_images(x.detach())
        delta = self.space.to_tensor_units(self.delta.to(x.device, delta_dtype(x))[None])
        return self.space.perturb(x, delta, max(len(x), 1)).reshape(images.shape)

    def to(self, device: torch.device | str) -> "Perturbation":
        moved: dict[str, Any] = {name: t.to(device) for name, t in self._tensors().items()}
        return replace(self, **moved)

    def into(self, space: PixelSpace) -> "Perturbation":
        """The same change of the pixels, for tensors in another space."""
        scale = space.span / self.space.span
        return replace(self, delta=self.delta * scale, eps=self.eps * scale, space=space)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors. A crash leaves an earlier file at `path` as it was."""
        from safetensors.torch import save

        names = ("eps", "method", "scores", "reliable", "notes", "evaluations")
        facts = {name: getattr(self, name) for name in names} | {"space": asdict(self.space)}
        metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "facts": json.dumps(facts)}
        tensors = {name: t.detach().cpu().contiguous() for name, t in self._tensors().items()}
        write_file(path, save(tensors, metadata))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Perturbation":
        """Onto the CPU."""
        from safetensors import SafetensorError, safe_open

        if os.path.isdir(path):
            raise IsADirectoryError(f"{path} is a folder: name the perturbation's file in it")
        try:
            with safe_open(os.fspath(path), "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ValueError(f"{path} is not a perturbation saved by sat_ext")
                if metadata.get("version") != str(FORMAT_VERSION):
                    raise ValueError(
                        f"{path} has format version {metadata.get('version')}: upgrade sat_ext"
                    )
                # Copied, so that nothing stays mapped to a file that may be replaced.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or is no safetensors file: {error}") from error
        facts = json.loads(metadata["facts"])
        facts |= {"space": PixelSpace.of(**facts["space"]), "notes": tuple(facts["notes"])}
        return cls(**tensors, **facts)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for name in ("delta", "target", "mask", "fitted_on")}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _on_bytes(self, images: Tensor) -> Tensor:
        whole_levels = int(self.space.levels(self.eps) + 1e-4)
        levels = (self.delta.to(images.device) * (255 / self.space.span)).round()
        return (images + levels.clamp(-whole_levels, whole_levels)).clamp(0, 255).to(torch.uint8)

    def _on_picture(self, picture: Any) -> Any:
        from PIL import Image

        if not isinstance(picture, Image.Image):
            raise TypeError(f"images must be a tensor or a PIL image, not {type(picture).__name__}")
        pixels = np.array(picture.convert("L" if len(self.delta) == 1 else "RGB"))
        perturbed = self(torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1))
        return Image.fromarray(perturbed.permute(1, 2, 0).squeeze(2).numpy())
