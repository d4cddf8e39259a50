"""torchvision's and timm's models, against those libraries' own loaders and transforms."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torchvision import models

from sat_ext.cli import main
from sat_ext.data import Preprocess, load_data
from sat_ext.data.classes import imagenet_classes
from sat_ext.evaluation.inputs import load_for_attack
from sat_ext.models import describe_model, load_model, save_model
from sat_ext.training import run
from sat_ext.training.inputs import load_for_training
from sat_ext.training.settings import Settings

X = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
SHUFFLENET = "torchvision/shufflenet_v2_x0_5"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a file where torchvision keeps its downloads, so that it fetches nothing."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("fetched"))

    def publish(name, state):
        path = tmp_path / "hub/checkpoints" / Path(models.get_model_weights(name).DEFAULT.url).name
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, path)
        return path

    return publish


@pytest.fixture
def small_vits(monkeypatch):
    """torchvision's own builders, with one narrow layer."""
    vits = models.vision_transformer
    build, small = vits._vision_transformer, {"num_layers": 1, "num_heads": 1}
    small |= {"hidden_dim": 8, "mlp_dim": 8}
    monkeypatch.setattr(vits, "_vision_transformer", lambda **given: build(**given | small))


def sensitive(network):
    """In eval mode, with an output that depends on the image, as a fresh network's hardly does."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
        elif isinstance(module, torch.nn.Linear):
            module.reset_parameters()
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules()):
        network.train()(X)
    return network.eval()


def test_a_torchvision_model_predicts_as_under_its_preset(publish, photos, originals):
    network = sensitive(models.shufflenet_v2_x0_5())
    publish("shufflenet_v2_x0_5", network.state_dict())
    model, about = load_model(SHUFFLENET)
    assert (about.size, about.labels) == ((224, 224), imagenet_classes())
    images, _ = load_data(photos, classes=["cat", "dog"], size=about.size).test.tensors()
    preset = models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    theirs = torch.stack([preset(image) for image in originals])
    torch.testing.assert_close(model.normalize(images), theirs)
    torch.testing.assert_close(model(images), network(theirs))
    with pytest.raises(ValueError, match="3 channels, not 1"):
        load_model(SHUFFLENET, channels=1)


def test_each_of_torchvisions_weights_has_its_own_preprocessing():
    assert describe_model("torchvision/resnet50").preprocess == Preprocess(232, (224, 224))
    assert describe_model("torchvision/resnet50.IMAGENET1K_V1").preprocess.resize == 256
    assert describe_model("torchvision/fcn_resnet50").preprocess == Preprocess(520)


@pytest.mark.usefixtures("small_vits")
@pytest.mark.parametrize(
    ("name", "side"), [("mnasnet0_5", 64), ("vit_b_32", 224), ("vit_h_14", 518)]
)
def test_weights_that_only_their_own_loader_could_read(publish, tmp_path, name, side):
    network = sensitive(models.get_model(name, **{"image_size": side} if "vit" in name else {}))
    state = network.state_dict()
    if name == "vit_b_32":  # Its file is older than the present names.
        for key in list(state):
            old = key.replace("mlp.0.", "mlp.linear_1.").replace("mlp.3.", "mlp.linear_2.")
            state[old] = state.pop(key)
        state._metadata["encoder.layers.encoder_layer_0.mlp"]["version"] = 1
    path = publish(name, state)
    save_model(tmp_path / "run", *load_model(f"torchvision/{name}"))
    x = torch.rand(1, 3, side, side)
    for model, _ in (load_model(tmp_path / "run"), load_model(f"torchvision/{name}", path)):
        torch.testing.assert_close(model.network(x), network(x))


def test_code_in_a_published_file_is_not_run(publish, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    publish("shufflenet_v2_x0_5", Payload())
    with pytest.raises(OSError, match="could not get its weights"):
        load_model(SHUFFLENET)
    assert not (tmp_path / "ran").exists()


def test_a_segmentation_model_gets_both_its_heads_afresh(publish):
    network = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    publish("lraspp_mobilenet_v3_large", network.state_dict())
    model, description = load_model("torchvision/lraspp_mobilenet_v3_large", classes=3)
    assert model(X)["out"].shape == (2, 3, 64, 64)
    torch.testing.assert_close(model.network.backbone.state_dict(), network.backbone.state_dict())
    assert not description.trained


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "convnext_base.fb_in22k_ft_in1k_384"])
def test_timms_centre_crop_and_squash_give_timms_pixels(name, photos, originals):
    timm = pytest.importorskip("timm")
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    transform = timm.data.create_transform(**config, normalize=False)
    images, _ = load_data(photos, **describe_model(f"timm/{name}").input_options()).test.tensors()
    assert torch.equal(images, torch.stack([transform(image) for image in originals]) / 255)


@pytest.fixture
def timm_model(tmp_path):
    network = pytest.importorskip("timm").create_model("test_resnet", num_classes=5).eval()
    torch.save(network.state_dict(), tmp_path / "weights.pt")
    return network, "timm/test_resnet.r160_in1k", tmp_path / "weights.pt"


def test_a_timm_model_brings_its_config_and_is_rebuilt_from_a_folder(tmp_path, timm_model):
    network, *named = timm_model
    model, description = load_model(*named)
    assert (description.size, description.labels) == ((160, 160), 5)
    save_model(tmp_path, model, description)
    torch.testing.assert_close(load_model(tmp_path)[0](X), network((X - 0.5) / 0.5))
    assert describe_model(tmp_path) == description
    with pytest.raises(ValueError, match=r"did you mean resnet18\.a1_in1k"):
        load_model("timm/resnet18.a1_in1j")


def test_timms_bare_encoders_are_not_read_as_classifiers():
    pytest.importorskip("timm")
    with pytest.raises(ValueError, match=r"no head.*task="):
        load_model("timm/vit_small_patch16_224.dino")


@pytest.mark.parametrize("size", [None, 160, 48])
def test_a_fine_tuned_model_is_scored_on_the_pixels_of_its_training(
    tmp_path, timm_model, photos, size
):
    model, about, data = load_for_training(photos, *timm_model[1:], size=size)
    published = describe_model(timm_model[1]).preprocess
    assert data.options.preprocess == (None if size == 48 else published)
    run.train(model, data, Settings("none", epochs=1), out=tmp_path / "run", description=about)
    _, scored, _ = load_for_attack(str(photos), str(tmp_path / "run"))
    assert torch.equal(scored.test.tensors()[0], data.test.tensors()[0])


def test_a_run_that_began_without_preprocessing_goes_on_without(tmp_path, timm_model, photos):
    """Release 0.1.0 began every run so."""
    _, spec, weights = timm_model
    model, about, _ = load_for_training(photos, spec, weights)
    data, settings = load_data(photos, size=160), Settings("none", epochs=1)
    run.train(model, data, settings, out=tmp_path / "run", description=about)
    (tmp_path / "run/model.safetensors").unlink()
    line = f"train --data {photos} --model {spec} --weights {weights} --defense none --epochs 1"
    assert main([*line.split(), "--no-measure", "--device", "cpu", "--out", f"{tmp_path}/run"]) == 0
    assert describe_model(tmp_path / "run") == replace(about, preprocess=None, trained=True)
