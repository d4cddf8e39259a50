import pytest
import torch

from sat_ext.cli.devices import on_device


@pytest.mark.cuda
def test_a_command_leaves_the_current_card_as_it_was():
    last = torch.cuda.device_count() - 1
    with on_device(f"cuda:{last}"):
        assert torch.cuda.current_device() == last
    assert torch.cuda.current_device() == 0
