"""Tiny models with random weights, saved by `save_pretrained`, against transformers itself."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sat_ext import HeapAdversary
from sat_ext.cli import main
from sat_ext.data import Preprocess, display_names, load_data
from sat_ext.data.classes import imagenet_classes
from sat_ext.models import Description, describe_model, load_model, save_model

hf = pytest.importorskip("transformers")

PETS = {"id2label": {0: "dog", 1: "eel", 2: "cat"}}
SQUARE = {"height": 32, "width": 32}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
VIT |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.5}
SEGFORMER = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
SEGFORMER |= {"decoder_hidden_size": 8, "sr_ratios": [1] * 4, "initializer_range": 0.5}
KINDS = {
    "resnet": ("ResNetForImageClassification", RESNET, "ConvNext", {"shortest_edge": 32}),
    "vit": ("ViTForImageClassification", VIT, "ViT", SQUARE),
    "segformer": ("SegformerForSemanticSegmentation", SEGFORMER, "Segformer", SQUARE),
}


@pytest.fixture
def saved(tmp_path):
    def saved(kind="resnet", processor=None, **settings):
        name, shape, family, size = KINDS[kind]
        torch.manual_seed(0)
        network = getattr(hf, name)(getattr(hf, name).config_class(**shape | PETS | settings))
        network.save_pretrained(tmp_path / "saved")
        processor = processor or getattr(hf, f"{family}ImageProcessor")(size=size)
        processor.save_pretrained(tmp_path / "saved")
        return tmp_path / "saved", network.eval(), processor

    return saved


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_runs_as_in_transformers_and_survives_without_the_original(saved, tmp_path, kind):
    folder, network, _ = saved(kind)
    model, about = load_model(folder)
    assert (about.labels, about.size, about.trained) == (("dog", "eel", "cat"), (32, 32), True)
    assert Description.from_json(json.loads(json.dumps(about.to_json()))) == about
    save_model(tmp_path / "run", model, about)
    shutil.rmtree(folder)
    x = torch.rand(2, 3, 32, 32)
    for again, same in (load_model(tmp_path / "run"), load_model(about.spec, tmp_path / "run")):
        torch.testing.assert_close(again(x).logits, network(model.normalize(x)).logits)
        assert same == about


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 32, "width": 40}, "do_normalize": False}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE}),
    ],
)
def test_the_pixels_are_the_image_processors(saved, photos, originals, family, settings):
    folder, *_ = saved(processor=getattr(hf, f"{family}ImageProcessor")(**settings))
    model, about = load_model(folder)
    images, _ = load_data(photos, classes=about.labels, size=about.size).test.tensors()
    processor = hf.AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = processor(originals, return_tensors="pt").pixel_values
    levels = 255 * (model.normalize(images) - theirs).abs() * model.normalize.std
    assert levels.max() < 0.01


def test_a_processor_that_does_something_else_is_refused(saved):
    folder, *_ = saved(processor=hf.MobileViTImageProcessor())  # It swaps red and blue.
    with pytest.raises(ValueError, match="MobileViTImageProcessor does more than resize"):
        load_model(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fast_path_attacks_as_the_plain_one_does(saved, device, kind):
    model = load_model(saved(kind)[0])[0].to(device)
    x = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    y = model(x).logits.argmax(1)
    gains = []
    for fast in (False, True):
        torch.manual_seed(0)
        adversary = HeapAdversary(model, eps=8 / 255, sharedness=1, fast=fast)
        clean, attacked = (
            torch.nn.functional.cross_entropy(model(images).logits, y)
            for images in (x, adversary(x, y))
        )
        gains.append((attacked - clean).item())
    assert gains[1] > 0.8 * gains[0] > 0
    assert kind != "resnet" or adversary.execution.path == "frozen", adversary.execution


@pytest.mark.parametrize("kind", KINDS)
def test_other_classes_get_a_fresh_head_and_known_ones_their_rows(saved, kind):
    folder, network, _ = saved(kind)
    x = torch.rand(2, 3, 32, 32)
    model, about = load_model(folder, classes=["cat", "dog"])
    assert about.trained
    torch.testing.assert_close(model.network(x).logits, network(x).logits[:, [2, 0]])
    model, about = load_model(folder, classes=["oak", "elm", "fir", "yew"])
    assert (model(x).logits.shape[1], about.trained) == (4, False)
    torch.testing.assert_close(*(n.base_model.state_dict() for n in (model.network, network)))


def test_the_commands_train_it_and_attack_the_result(saved, photos, tmp_path, device):
    folder, *_ = saved(id2label={0: "oak", 1: "elm"})
    common = ["--data", str(photos), "--device", str(device)]
    line = f"train --model {folder} --eps 4/255 --epochs 1 --no-measure --out {tmp_path}/run"
    assert main([*line.split(), *common]) == 0
    about = describe_model(tmp_path / "run")
    assert about.labels == ("cat", "dog")
    assert about.preprocess == Preprocess(36, (32, 32), "bicubic", "down")
    line = f"attack --model {tmp_path}/run --eps 8/255 --budget 64 --no-analyses --out {tmp_path}/a"
    assert main([*line.split(), *common]) == 0


def test_class_names_come_from_the_config(saved):
    def labels(names):
        change_config(folder, id2label=dict(enumerate(names)))
        return describe_model(folder).labels

    folder, *_ = saved()
    words = [f"{word}, a synonym" for word in display_names(imagenet_classes())]
    assert labels(words) == imagenet_classes()
    assert labels(["background", *words]) == ("background", *imagenet_classes())
    assert labels([words[1], words[0], *words[2:]])[0] == "goldfish, a synonym"
    assert labels(["LABEL_0", "LABEL_1"]) == 2
    assert labels(["crane", "cat", "crane"]) == ("crane (0)", "cat", "crane (2)")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["DetrForObjectDetection"]}, "DetrForObjectDetection.*task="),
        ({"architectures": ["ResNetModel"]}, "ResNetModel.*task="),
        ({"problem_type": "multi_label_classification"}, "multi_label.*task="),
        ({"architectures": ["MyOwnForImageClassification"]}, "own code is never run"),
    ],
)
def test_other_kinds_of_model_are_refused(saved, settings, message):
    folder, *_ = saved()
    change_config(folder, **settings)
    with pytest.raises(ValueError, match=message):
        load_model(f"hf/{folder}")


def test_nothing_is_guessed_or_unpickled_for_an_incomplete_folder(saved):
    folder, network, _ = saved()
    state = load_file(folder / "model.safetensors")
    save_file(
        {k: v for k, v in state.items() if "classifier" not in k}, folder / "model.safetensors"
    )
    with pytest.raises(OSError, match="2 tensors are missing, such as classifier"):
        load_model(folder)
    (folder / "model.safetensors").unlink()
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(OSError, match=r"model\.safetensors"):
        load_model(folder)
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match="image processor too"):
        load_model(folder)
