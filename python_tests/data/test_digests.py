import torch

from sat_ext.data import fashion_sample
from sat_ext.data.digests import digests
from sat_ext.runtime.pixels import PixelSpace


def test_the_stored_definition():
    def signed(number):
        return (number + 2**63) % 2**64 - 2**63

    pixels, mixer, total = torch.randint(256, (1, 3, 2, 2)), 0x2545F4914F6CDD1D, 0
    for place, level in enumerate(pixels.flatten().tolist(), 1):
        weight = signed(place * mixer)
        total += level * 257 * (weight ^ weight >> 32) * mixer
    assert digests(pixels / 255, PixelSpace()).tolist() == [signed(total)]


def test_images_differ_but_not_by_their_device_layout_or_space(device):
    x, _ = fashion_sample().test.tensors()
    x = torch.cat([x, x.flip(2), 1 - x], 1)
    expected = digests(x, PixelSpace())
    assert len(expected.unique()) == len(x)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    other = ((x * 255 - 120) / std).to(device, memory_format=torch.channels_last)
    assert torch.equal(digests(other, PixelSpace.of((0, 255), 120, std)).cpu(), expected)
