import pytest
import torch

from sat_ext.data import TensorSplit


@pytest.mark.parametrize("labels", [torch.arange(4000) % 10, torch.arange(4000) // 400])
def test_no_order_biases_a_sample(labels):
    split = TensorSplit(torch.zeros(4000, 1, 1, 1, dtype=torch.uint8), labels)
    sample = split.spread(2000).labels
    assert len(sample) == 2000 and (sample.bincount(minlength=10) - 200).abs().max() < 35
    torch.manual_seed(1)
    assert torch.equal(split.spread(2000).labels, sample)
    assert torch.equal(split.spread(5000).labels, labels)
