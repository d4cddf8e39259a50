import sys

import pytest
import torch
from torchvision import models

from sat_ext.data.classes import imagenet_classes
from sat_ext.models import describe_model, load_model, save_model

X = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))

FACTORIES = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=4):
        super().__init__()
        self.head = nn.Linear(6, num_classes)
        self.stem = nn.Conv2d(3, 6, 3)

    def forward(self, x):
        return self.head(self.stem(x).mean((2, 3)))

def plain(num_classes):
    return nn.Sequential(nn.Conv2d(3, num_classes, 1))

def nothing():
    pass
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_nets", None)


@pytest.fixture
def published(monkeypatch):
    """Stands in for the download of torchvision's weights."""

    def published(network):
        def download(self, *, check_hash, weights_only):
            assert weights_only
            return network.state_dict()

        monkeypatch.setattr(models.WeightsEnum, "get_state_dict", download)
        return network.eval()

    return published


def test_a_torchvision_model_brings_its_normalisation_size_and_classes(published):
    network = published(models.shufflenet_v2_x0_5())
    model, description = load_model("torchvision/shufflenet_v2_x0_5")
    normalised = models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms(crop_size=64, resize_size=64)
    torch.testing.assert_close(model(X), network(normalised(X)))
    assert (description.size, description.labels) == ((224, 224), imagenet_classes())
    assert describe_model("torchvision/inception_v3").size == (299, 299)
    with pytest.raises(ValueError, match="3 channels, not 1"):
        load_model("torchvision/shufflenet_v2_x0_5", channels=1)


def test_a_segmentation_model_gets_both_its_heads_afresh(published):
    network = published(models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None))
    model, description = load_model("torchvision/lraspp_mobilenet_v3_large", classes=3)
    assert model(X)["out"].shape == (2, 3, 64, 64)
    torch.testing.assert_close(model.network.backbone.state_dict(), network.backbone.state_dict())
    assert not description.trained


def test_a_timm_model_brings_its_config_and_is_rebuilt_from_a_folder(tmp_path):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", num_classes=5).eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    model, description = load_model("timm/test_resnet.r160_in1k", tmp_path / "weights.pt")
    assert (description.size, description.labels) == ((160, 160), 5)
    save_model(tmp_path, model, description)
    torch.testing.assert_close(load_model(tmp_path)[0](X), network((X - 0.5) / 0.5))
    with pytest.raises(ValueError, match=r"did you mean resnet18\.a1_in1k"):
        load_model("timm/resnet18.a1_in1j")


@pytest.mark.parametrize(
    ("classes", "rows"),
    [
        (None, [0, 1, 2]),
        (3, [0, 1, 2]),
        (["0", "1", "2"], [0, 1, 2]),
        (["eel", "cat", "dog"], [2, 0, 1]),
        (["eel", "Cat"], [2, 0]),
        (["oak", "elm", "fir"], None),
        (16, None),
    ],
)
def test_fine_tuning_keeps_the_body_and_the_head_of_known_classes(tmp_path, classes, rows):
    before, description = load_model("resnet20:4", classes=["cat", "dog", "eel"])
    assert not description.trained
    save_model(tmp_path, before, description)
    after, description = load_model(tmp_path, classes=classes)
    assert description.trained == (rows is not None)
    torch.testing.assert_close(
        after.network.layer3.state_dict(), before.network.layer3.state_dict()
    )
    if rows:
        torch.testing.assert_close(after(X), before(X)[:, rows])
    else:
        assert after(X).shape == (2, description.classes)
        assert not torch.isin(after.network.fc.weight, before.network.fc.weight).any()


@pytest.mark.usefixtures("factories")
def test_a_factory_takes_pixels_and_its_head_is_the_last_layer_to_run():
    model, description = load_model("my_nets:Net", size=(8, 8))
    assert (description.classes, description.channels, description.trained) == (4, 3, True)
    assert torch.equal(model(X), model.network(X))
    model, description = load_model("my_nets:Net", classes=9, size=(8, 8))
    assert (model(X).shape, description.trained) == ((2, 9), False)
    assert load_model("my_nets:plain", classes=2)[0](X).shape == (2, 2, 64, 64)


@pytest.mark.usefixtures("factories")
def test_a_folder_runs_a_factory_only_if_the_user_names_it(tmp_path):
    model, description = load_model("my_nets:Net", classes=9, size=(8, 8), std=[0.5])
    save_model(tmp_path / "run", model, description)
    del sys.modules["my_nets"]
    with pytest.raises(ValueError, match="my_nets:Net, which is not run unasked"):
        load_model("run")
    assert "my_nets" not in sys.modules
    assert torch.equal(load_model("my_nets:Net", "run")[0](X), model(X))


@pytest.mark.usefixtures("factories")
@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("resnet2O", {}, "did you mean resnet20"),
        ("resnet20:wide", {}, "width must be a number"),
        ("resnet20:4", {"channels": 1, "mean": (0.5, 0.5, 0.5)}, "one value each, or 1"),
        ("resnet20:4", {"std": (0.0,)}, "std positive"),
        ("resnet20:4", {"weights": "absent.pt"}, "absent.pt: no such file"),
        ("torchvision/resnet_18", {}, "did you mean resnet18"),
        ("my_nets:absent", {}, "no attribute 'absent'"),
        ("my_nets:nothing", {}, "returned NoneType"),
        ("my_nets:plain", {}, "needs num_classes"),
        ("my_nets:Net", {"channels": 1, "size": (8, 8)}, r"fails on images of \(1, 8, 8\)"),
        (".", {}, "model.safetensors: no such file"),
    ],
)
def test_mistakes_get_one_line(spec, options, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message) as caught:
        load_model(spec, **options)
    assert "\n" not in str(caught.value)
