"""Outputs and labels are read where there is one sensible reading, and refused elsewhere."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import HeapAdversary, evaluate, universal_attack, universal_robustness
from sat_ext.tasks import Classification

from ..toys import Then, batch, convnet, halfspace

ENTRY_POINTS = [
    evaluate,
    lambda model, data: universal_attack(model, data, 0.1),
    lambda model, data: HeapAdversary(model, 0.1)(*data),
]


def configured(**attributes):
    model = convnet()
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize("call", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda z: (z.repeat(1, 4), z), r"0 \[20\], 1 \[5\].*output=1"),
        (lambda z: z[:, None].expand(-1, 100, -1), "task="),
        (lambda z: {"logits": z, "pred_boxes": z}, "task="),
        (lambda z: {"last_hidden_state": z[:, None], "pooler_output": z}, "task="),
        (lambda z: {"image_embeds": z}, "task="),
    ],
)
def test_an_output_that_is_not_plainly_logits_is_refused(call, wrap, words):
    with pytest.raises(ValueError, match=words):
        call(Then(convnet(), wrap), batch())


@pytest.mark.parametrize("call", ENTRY_POINTS)
def test_a_model_or_labels_for_another_task_are_refused(call):
    multi_label = SimpleNamespace(problem_type="multi_label_classification")
    for model in (configured(config=multi_label), configured(num_classes=0)):
        with pytest.raises(ValueError, match="task="):
            call(model, batch())
    with pytest.raises(ValueError, match=r"several classes.*task="):
        call(convnet(), (batch()[0], torch.ones(6, 5).tril()))


@pytest.mark.parametrize("choice", [1, "head"])
def test_an_output_can_be_chosen(choice):
    model, _, test, _ = halfspace(20)
    both = Then(model, lambda z: namedtuple("Both", "body head")(-z, z))
    assert evaluate(both, test, task=Classification(output=choice)).accuracy == 1
    with pytest.raises(ValueError, match=r"no output 'tail', only 'body' \[2\], 'head' \[2\]"):
        evaluate(both, test, task=Classification(output="tail"))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bool])
def test_one_logit_is_two_classes(device, shape, dtype):
    model, fit, test, distances = halfspace(100)
    model = Then(model, lambda z: z[:, 1].reshape(shape)).to(device)
    fit, test = ((x, y.to(dtype).view(shape)) for x, y in (fit, test))
    scores = evaluate(model, test, universal_attack(model, fit, 0.1, budget=300))
    assert scores.clean_accuracy == 1
    assert scores.error_rate == pytest.approx((distances < 0.1).float().mean().item())


def test_one_probability_is_not_taken_for_a_logit():
    model, fit, test, _ = halfspace(40)
    model = Then(model, lambda z: (20 * z[:, 1:]).sigmoid())
    for call in (lambda: evaluate(model, test), lambda: universal_robustness(model, fit, test)):
        with pytest.raises(ValueError, match="sigmoid"):
            call()


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_one_hot_labels_are_class_indices(device, dense, dtype):
    model, (x, y) = convnet(dense=dense).to(device).double(), batch(dense=dense, device=device)
    x, one_hot = x.double(), F.one_hot(y, 5).movedim(-1, 1).to(dtype)
    adversary = HeapAdversary(model, 0.1, 2, random_start=False)
    assert torch.equal(adversary(x, one_hot), adversary(x, y))
    assert evaluate(model, (x, one_hot)) == evaluate(model, (x, y))
    deltas = []
    for labels in (y, one_hot):
        torch.manual_seed(0)
        deltas.append(universal_attack(model, (x, labels), 0.1, budget=100).delta)
    assert torch.equal(*deltas)


def test_soft_labels_climb_their_cross_entropy(device):
    model, (x, _) = convnet().to(device).double(), batch(device=device)
    x, y = x.double().requires_grad_(), torch.randn(6, 5, device=device).double().softmax(1)
    (grad,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
    found = HeapAdversary(model, 0.1, steps=1, cap=None, random_start=False)(x, y)
    torch.testing.assert_close(found, (x + 0.1 * grad.sign()).clamp(0, 1))


def test_logits_of_one_pixel_are_a_classifiers():
    model, (x, y) = convnet(), batch()
    assert evaluate(Then(model, nn.Unflatten(1, (5, 1, 1))), (x, y)) == evaluate(model, (x, y))
