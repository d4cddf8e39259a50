"""What every test shares: the devices to run on, and repeatable randomness."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # `device` holds no state, so reusing it across examples is harmless.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

DEVICES = ["cpu"] + [
    pytest.param(f"cuda:{index}", marks=pytest.mark.cuda)
    for index in range(torch.cuda.device_count())
]


SIMULATED = "SIMULATED_CARDS" in os.environ  # gpu/run sets it.


def pytest_configure(config):
    for marker in (
        "real_card: is skipped on the simulated GPU, as tests of torch.compile must be",
        "t4: is also part of CI's run on a simulated T4",
    ):
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if SIMULATED and item.get_closest_marker("real_card"):
        pytest.skip("needs a real GPU")


@pytest.fixture
def gpu():
    """The simulated GPU's counters and switches, which gpu/simulator/probes.py describes."""
    if not SIMULATED:
        pytest.skip("needs the simulated GPU: use python_tests/gpu/run")
    from simulator import probes

    return probes


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
