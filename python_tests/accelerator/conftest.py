import pytest
import torch


@pytest.fixture
def unoptimised_torchscript():
    """Its optimiser compiles kernels of its own, which a simulated GPU cannot run."""
    with torch.jit.optimized_execution(False):
        yield
