"""Preparing a model is safe for code outside torch, for other threads and for compiled models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock

import sat_ext
from sat_ext import HeapAdversary
from sat_ext.accelerator.frozen.trace import trace

from ..toys import batch, convnet


class Consulting(nn.Module):
    """Adds to its logits what some other runtime says."""

    def __init__(self, consult):
        super().__init__()
        self.net, self.consult = convnet(), consult

    def forward(self, x):
        return self.net(x) + torch.from_numpy(self.consult(x.detach().numpy())).mean()


def test_tracing_hands_no_proxy_to_other_code():
    given = []
    with pytest.raises(TypeError, match="code outside torch"):
        trace(Consulting(given.append), batch()[0])
    assert not given


def test_a_model_that_calls_onnxruntime_is_attacked_as_it_is():
    runtime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    ends = [[helper.make_tensor_value_info(name, 1, None)] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", *ends)
    file = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    session = runtime.InferenceSession(file.SerializeToString())
    model = Consulting(lambda x: session.run(None, {"x": x})[0])
    fast, plain = (HeapAdversary(model, 0.1, random_start=False, fast=f) for f in (True, False))
    x, y = batch()
    assert torch.equal(fast(x, y), plain(x, y))
    assert fast.execution.path == "original" and "onnxruntime" in str(fast.execution)


def test_tracing_leaves_another_threads_model_alone():
    other, x, results = convnet().eval(), batch()[0], []

    class Interrupted(nn.Module):
        def forward(self, proxy):
            thread = threading.Thread(target=lambda: results.append(other(x)))
            thread.start(), thread.join()
            return proxy * 2

    trace(Interrupted(), x)
    assert torch.equal(results[0], other(x))


@pytest.mark.parametrize("fast", [True, False])
def test_threads_may_share_an_adversary(device, fast):
    model = nn.Sequential(nn.Dropout(), convnet()).to(device).train()
    batches = [batch(device=device) for _ in range(24)]
    shared, own = (HeapAdversary(model, 0.1, 2, random_start=False, fast=fast) for _ in range(2))
    expected = [own(*each) for each in batches]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: shared(*each), batches))
    torch.testing.assert_close(found, expected)
    assert all(module.training for module in model.modules())


def exported(model, x):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (x,), dynamic_shapes=sizes).module()


COMPILERS = {
    "traced": torch.jit.trace,
    "scripted": lambda model, _: torch.jit.script(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
    "exported": exported,
    "exported, inside another": lambda model, x: nn.Sequential(exported(model, x)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("unoptimised_torchscript")
@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_compiled_model_is_attacked_and_scored_as_it_is(device, monkeypatch, compiler):
    monkeypatch.setattr("sat_ext.accelerator.selection.fast_dtype", lambda device: torch.float32)
    model, (x, y) = convnet().to(device).eval(), batch(device=device)
    both = model, COMPILERS[compiler](model, x)
    expected, found = (
        HeapAdversary(m, 0.1, 2, 1, cap=None, random_start=False)(x, y) for m in both
    )
    assert (found != expected).float().mean() < 0.02
    y = model(x).argmax(1)
    assert sat_ext.evaluate(both[1], (x, y)).accuracy == 1
    assert sat_ext.universal_attack(both[1], (x, y), 0.1, budget=60).delta.abs().max() > 0.05


def test_a_function_marked_for_torch_fx_stays_one_node():
    block = SwinTransformerBlock(4, 1, [2, 2], [1, 1]).eval()
    x = torch.rand(2, 3, 5, 4)
    torch.testing.assert_close(trace(block, x)(x[:, :2]), block(x[:, :2]))


def test_a_hugging_face_model_keeps_the_fast_path():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=5)
    adversary = HeapAdversary(transformers.ResNetForImageClassification(config), 0.1, cap=None)
    adversary(*batch())
    assert adversary.execution.path == "frozen", adversary.execution
