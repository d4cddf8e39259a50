import sys

import pytest
import torch

from sat_ext.data import DataNotice
from sat_ext.models import load_model, save_model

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

class Auxiliary(Net):
    def __init__(self):
        super().__init__()
        self.aux = nn.Linear(6, 4)

    def forward(self, x):
        return {"out": super().forward(x), "aux": self.aux(self.stem(x).mean((2, 3)))}

def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 5 * 5, 4))

def library():
    from torchvision.models import squeezenet1_1
    return squeezenet1_1(num_classes=4)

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
def test_a_factorys_head_is_found_without_a_size():
    assert load_model("my_nets:Net")[1].classes == load_model("my_nets:dense")[1].classes == 4
    assert load_model("my_nets:Net", classes=9)[0](X).shape == (2, 9)


@pytest.mark.usefixtures("factories")
def test_a_librarys_network_is_scored_once_its_normalisation_is_known(tmp_path):
    model, description = load_model("my_nets:library", mean=[0.5], std=[0.25])
    assert torch.equal(model(X), model.network((X - 0.5) / 0.25))
    save_model(tmp_path / "run", model, description)
    assert torch.equal(load_model("my_nets:library", "run")[0](X), model(X))


def test_a_head_without_names_is_not_given_the_datas_in_silence(tmp_path):
    save_model(tmp_path, *load_model("small-cnn", classes=2))
    with pytest.warns(DataNotice, match="keeping their head.*'cat' to 'dog'"):
        load_model(tmp_path, classes=["cat", "dog"])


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
        ("torchvision/resnet18.V9", {}, "are IMAGENET1K_V1, DEFAULT"),
        ("my_nets:Auxiliary", {"classes": 3}, "has 4 classes, not 3, and its head cannot be found"),
        ("my_nets:dense", {"classes": 3}, "needs a size"),
        ("my_nets:library", {}, "torchvision, which does not normalise"),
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
