"""The built-in networks: plain `nn` modules that `torch.fx` can trace."""

import torch.nn.functional as F
from torch import Tensor, nn


def _conv_bn_relu(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


def _resize(scores: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(scores, size=like.shape[-2:], mode="bilinear", align_corners=False)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module | None = None
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(branch + (x if self.downsample is None else self.downsample(x)))


class ResNet20(nn.Module):
    """Three stages of three blocks, `width`, twice and four times as wide; torchvision's names."""

    def __init__(self, classes: int = 10, channels: int = 3, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.layer1 = self._stage(width, width, 1)
        self.layer2 = self._stage(width, 2 * width, 2)
        self.layer3 = self._stage(2 * width, 4 * width, 2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(4 * width, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    @staticmethod
    def _stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
        rest = (_ResidualBlock(outputs, outputs, 1) for _ in range(2))
        return nn.Sequential(_ResidualBlock(inputs, outputs, stride), *rest)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        return self.fc(self.avgpool(x).flatten(1))


def wide_resnet50_2(classes: int = 1000, channels: int = 3, width: int = 64) -> nn.Module:
    """torchvision's WRN-50-2, untrained. `width` scales the inside of each bottleneck."""
    from torchvision.models.resnet import Bottleneck, ResNet

    network = ResNet(Bottleneck, [3, 4, 6, 3], num_classes=classes, width_per_group=2 * width)
    if channels != 3:
        network.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    return network


class FCN8s(nn.Module):
    """FCN-8s on VGG-16, with BatchNorm so that it trains from scratch. Takes any image size."""

    def __init__(self, classes: int = 19, channels: int = 3, width: int = 64) -> None:
        super().__init__()
        self.to_pool3 = nn.Sequential(
            self._stage(channels, width, 2),
            self._stage(width, 2 * width, 2),
            self._stage(2 * width, 4 * width, 3),
        )
        self.to_pool4 = self._stage(4 * width, 8 * width, 3)
        self.to_pool5 = self._stage(8 * width, 8 * width, 3)
        self.context = nn.Sequential(
            nn.Conv2d(8 * width, 64 * width, 7, padding=3),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Conv2d(64 * width, 64 * width, 1),
            nn.ReLU(inplace=True),
            nn.Dropout(),
        )
        self.score32 = nn.Conv2d(64 * width, classes, 1)
        self.score16 = nn.Conv2d(8 * width, classes, 1)
        self.score8 = nn.Conv2d(4 * width, classes, 1)

    @staticmethod
    def _stage(inputs: int, outputs: int, depth: int) -> nn.Sequential:
        rest = (_conv_bn_relu(outputs, outputs) for _ in range(depth - 1))
        return nn.Sequential(_conv_bn_relu(inputs, outputs), *rest, nn.MaxPool2d(2, ceil_mode=True))

    def forward(self, x: Tensor) -> Tensor:
        pool3 = self.to_pool3(x)
        pool4 = self.to_pool4(pool3)
        scores = self.score32(self.context(self.to_pool5(pool4)))
        scores = self.score16(pool4) + _resize(scores, pool4)
        scores = self.score8(pool3) + _resize(scores, pool3)
        return _resize(scores, x)


class SmallCNN(nn.Module):
    """Three convolutions and a linear layer, for images of about 28 pixels a side."""

    def __init__(self, classes: int = 10, channels: int = 1, width: int = 16) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _conv_bn_relu(channels, width, stride=2),
            _conv_bn_relu(width, 2 * width, stride=2),
            _conv_bn_relu(2 * width, 2 * width),
        )
        self.pool = nn.AdaptiveAvgPool2d(7)
        self.fc = nn.Linear(2 * width * 7 * 7, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.pool(self.features(x)).flatten(1))


class SmallFCN(nn.Module):
    """Five convolutions with one skip, for scenes of objects about 28 pixels across."""

    def __init__(self, classes: int = 11, channels: int = 1, width: int = 16) -> None:
        super().__init__()
        self.fine = _conv_bn_relu(channels, width, stride=2)
        self.coarse = nn.Sequential(
            _conv_bn_relu(width, 2 * width, stride=2),
            _conv_bn_relu(2 * width, 2 * width),
            _conv_bn_relu(2 * width, 2 * width, dilation=2),
            _conv_bn_relu(2 * width, 2 * width, dilation=3),
        )
        self.score_coarse = nn.Conv2d(2 * width, classes, 1)
        self.score_fine = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        scores = self.score_fine(fine) + _resize(self.score_coarse(self.coarse(fine)), fine)
        return _resize(scores, x)
