import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from sat_ext import Linf, Perturbation
from sat_ext.runtime.pixels import PixelSpace


def made(eps=8 / 255, **more):
    return Perturbation(eps * (3 * torch.rand(3, 6, 6) - 1.5).clamp(-1, 1), eps, **more)


def test_a_file_holds_all_of_it(tmp_path):
    space = PixelSpace.of((0, 1), (0.1, 0.2, 0.3), 0.5)
    facts = {"space": space, "method": "spgd", "scores": {"error_rate": 1 / 3, "iou": [None]}}
    facts |= {"reliable": False, "notes": ("Ünreliable",), "evaluations": 7}
    tensors = {"target": torch.randint(5, (6, 6)), "threat": Linf(8 / 255, torch.rand(3, 6, 6))}
    saved = made(**tensors, fitted_on=torch.tensor([-(2**62), 3]), **facts)
    saved.save(tmp_path / "new" / "uap.safetensors")
    loaded = Perturbation.load(tmp_path / "new" / "uap.safetensors")
    for name in ("delta", "target", "fitted_on"):
        assert torch.equal(getattr(loaded, name), getattr(saved, name))
    assert loaded.threat == saved.threat != Linf(8 / 255)
    assert loaded.eps == 8 / 255 and {name: getattr(loaded, name) for name in facts} == facts


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "uap.safetensors"
    save_file({"delta": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="not a perturbation"):
        Perturbation.load(path)
    with pytest.raises(OSError, match="is a folder"):
        Perturbation.load(tmp_path)
    save_file({"delta": torch.zeros(1)}, path, {"format": "sat_ext.perturbation", "version": "99"})
    with pytest.raises(ValueError, match="version 99"):
        Perturbation.load(path)
    made().save(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        Perturbation.load(path)


def test_applies_to_a_batch_or_one_image(device):
    uap, x = made(), torch.rand(4, 3, 6, 6, device=device)
    expected = (x + uap.delta.to(device)).clamp(0, 1)
    assert torch.equal(uap(x), expected) and torch.equal(uap(x[1]), expected[1])
    with pytest.raises(ValueError, match=r"\[3, 6, 6\] does not fit images of \[4, 1, 6, 6\]"):
        uap(x[:, :1])
    with pytest.raises(ValueError, match="mean= and std="):
        uap(x * 4 - 2)


@pytest.mark.parametrize(("levels", "most"), [(8, 8), (7.9, 7)])
def test_bytes_are_rounded_and_never_leave_the_ball(levels, most):
    uap, x = made(levels / 255), torch.randint(256, (50, 3, 6, 6), dtype=torch.uint8)
    change = uap(x).int() - x.int()
    assert change.abs().max() == most
    exact = (uap(x / 255) - x / 255) * 255
    assert (change - exact.clamp(-most, most)).abs().max() <= 0.501


def test_is_a_torchvision_transform():
    transforms = pytest.importorskip("torchvision.transforms.v2")
    uap, pixels = made(), torch.randint(256, (3, 6, 6), dtype=torch.uint8)
    picture = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    assert np.array_equal(np.array(uap(picture)), uap(pixels).permute(1, 2, 0))
    floats = [transforms.ToImage(), transforms.ToDtype(torch.float32, scale=True)]
    image, label = transforms.Compose([*floats, uap])(picture, 3)
    torch.testing.assert_close(image, (pixels / 255 + uap.delta).clamp(0, 1))
    assert label == 3


def test_the_file_does_not_tell_which_images_were_used(tmp_path):
    made(fitted_on=torch.tensor([0x1122334455667788])).save(tmp_path / "uap.pt")
    assert bytes.fromhex("8877665544332211") not in (tmp_path / "uap.pt").read_bytes()
    assert Perturbation.load(tmp_path / "uap.pt").fitted_on.tolist() == [0x1122334455667788]
    (tmp_path / "uap.pt.fitted_on.safetensors").unlink()
    alone = Perturbation.load(tmp_path / "uap.pt")
    assert alone.fitted_on is None and "not known which images" in alone.notes[0]


def test_it_cannot_claim_a_smaller_radius_than_it_has():
    with pytest.raises(ValueError, match=r"size 0\.5, which is more than eps=0\.1"):
        Perturbation(torch.full((1, 2, 2), -0.5), 0.1)
    assert Perturbation(torch.full((1, 2, 2), -0.5)).threat == Linf(0.5)


@pytest.mark.parametrize("scale", [1, 255])
@pytest.mark.parametrize("layout", [lambda d: d, lambda d: d[None], lambda d: d.permute(1, 2, 0)])
def test_a_published_array_has_the_radius_that_it_has(tmp_path, scale, layout):
    delta = made(10 / 255).delta
    np.save(tmp_path / "uap.npy", layout(delta * scale).numpy())
    torch.save(layout(delta * scale), tmp_path / "uap.pth")
    for name in ("uap.npy", "uap.pth"):
        uap = Perturbation.load(tmp_path / name)
        torch.testing.assert_close(uap.delta, delta)
        assert uap.eps == pytest.approx(10 / 255)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (made().delta / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), "multiply it by"),
        (torch.zeros(5, 3, 6, 6), r"shape \[5, 3, 6, 6\]"),
        ({"weight": torch.zeros(1)}, "holds a dict"),
        (torch.nn.ReLU(), "no plain array"),
    ],
)
def test_a_published_file_with_no_one_reading_is_refused(tmp_path, contents, words):
    torch.save(contents, tmp_path / "uap.pth")
    with pytest.raises(ValueError, match=words):
        Perturbation.load(tmp_path / "uap.pth")
