import pytest
import torch

from sat_ext import Linf
from sat_ext.registry import DEFENSES


@pytest.fixture(params=[name for name in DEFENSES if name != "none"])
def name(request):
    return request.param


@pytest.fixture
def make(name):
    """Builds the defense `name`, with few steps. A pool is fitted to `data`."""

    def make(model, data, **options):
        kind = DEFENSES[name]
        small = {"data": data, "sharedness": 4, "pool_passes": 1, "pool_images": 64}
        small |= {"fixed-pool": {"pool_size": 2}, "trades": {"steps": 3}}.get(name, {})
        own = {key: value for key, value in small.items() if key in kind.arguments()}
        return kind(model, **{"threat": Linf(0.05)} | own | options)

    return make


@pytest.fixture
def watch():
    """Collects the batches that a model learns from."""

    def watch(model):
        seen = []

        def note(module, arguments):
            if module.training and torch.is_grad_enabled():
                seen.append(arguments[0].detach().clone())

        model.train().register_forward_pre_hook(note)
        return seen

    return watch
