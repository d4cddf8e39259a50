"""The models, batches and attack settings that are timed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torchvision import models

from sat_ext.data import load_data
from sat_ext.models import FCN8s, ResNet20, load_model, wide_resnet50_2
from sat_ext.tasks import PAPER_CAP


@dataclass(frozen=True)
class Work:
    name: str
    build: Callable[[], nn.Module]
    x: Tensor
    y: Tensor
    sharedness: int
    steps: int
    eps: float
    cap: float | None = None
    """None for random weights, where every image would be past the cap and have no gradient."""

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().to(self.x.device).eval()

    def __str__(self) -> str:
        size = "×".join(map(str, self.x.shape))
        return f"{self.name}, {size}, s {self.sharedness}, {self.steps} steps"


@dataclass
class Setup:
    device: torch.device
    compiles: Callable[[Work], bool]
    data: str | None = None
    weights: dict[str, str] = field(default_factory=dict)
    normalisation: dict[str, list[float]] = field(default_factory=dict)

    def pick(self, cpu, gpu):
        return cpu if self.device.type == "cpu" else gpu

    def cifar(self, split: str, count: int) -> tuple[Tensor, Tensor]:
        """The last `count` images of a split, or noise."""
        if self.data is None:
            return self.noise(count, (32, 32), 10, seed=len(split))
        examples = getattr(load_data(self.data), split)
        pairs = [examples[index] for index in range(len(examples) - count, len(examples))]
        x, y = (torch.stack(column).to(self.device) for column in zip(*pairs, strict=True))
        return x.contiguous(), y

    def noise(self, count, size, classes, dense=False, seed=0) -> tuple[Tensor, Tensor]:
        torch.manual_seed(seed)
        y = torch.randint(classes, (count, *size) if dense else (count,))
        return torch.rand(count, 3, *size).to(self.device), y.to(self.device)

    def resnet20(self, sharedness: int, weights="hardened", count=None, eps=14 / 255) -> Work:
        x, y = self.cifar("test", count or self.pick(64, 128))
        if weights not in self.weights:
            return Work("ResNet20 (random)", ResNet20, x, y, sharedness, 4, eps)

        def build() -> nn.Module:
            return load_model("resnet20", self.weights[weights], **self.normalisation)[0]

        return Work(f"ResNet20 ({weights})", build, x, y, sharedness, 4, eps, PAPER_CAP)

    def wide_resnet(self) -> Work:
        batch = self.noise(self.pick(4, 128), (224, 224), 1000)
        return Work("WRN-50-2", wide_resnet50_2, *batch, self.pick(4, 32), 5, 10 / 255)

    def fcn(self) -> Work:
        count, width = self.pick((2, 16), (5, 64))
        batch = self.noise(count, (512, 1024), 19, dense=True)
        return Work(f"FCN-8s:{width}", partial(FCN8s, width=width), *batch, count, 5, 30 / 255)

    def paper(self) -> list[Work]:
        return [self.resnet20(1), self.resnet20(64), self.wide_resnet(), self.fcn()]

    def untuned(self) -> list[Work]:
        count, steps, works = self.pick(4, 64), self.pick(3, 5), []
        for name, build in _untuned_models().items():
            batch = self.noise(count, (224, 224), 21, dense=name.startswith("DeepLab"))
            works.append(Work(name, build, *batch, min(count, 32), steps, 10 / 255))
        return works


def _untuned_models() -> dict[str, Callable[[], nn.Module]]:
    builders = {
        "ResNeXt-50": models.resnext50_32x4d,
        "VGG-11-BN": models.vgg11_bn,
        "MobileNetV2": models.mobilenet_v2,
        "EfficientNet-B0": models.efficientnet_b0,
        "DenseNet-121": models.densenet121,
        "ConvNeXt-T": models.convnext_tiny,
        "DeepLabV3-MobileNet": partial(
            models.segmentation.deeplabv3_mobilenet_v3_large, weights_backbone=None
        ),
    }
    if find_spec("timm"):
        import timm

        builders["Pre-activation ResNet-50"] = partial(timm.create_model, "resnetv2_50")
        builders["Wide ResNet-26"] = partial(timm.create_model, "resnet26", base_width=128)
        builders["ViT-S/16"] = partial(timm.create_model, "vit_small_patch16_224")
    if find_spec("transformers"):
        from transformers import ResNetConfig, ResNetForImageClassification

        config = ResNetConfig(num_labels=1000)
        builders["Hugging Face ResNet-50"] = partial(ResNetForImageClassification, config)
    return builders
