"""What holds for every defense in a loop of the user's own."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from sat_ext import L2, Linf

from ..toys import Then, batch, convnet

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
POOLS = ("fixed-pool", "fictitious-play")


def network(device="cpu", dense=False):
    """It is the same function in training and in eval mode."""
    model = convnet(dense=dense)
    model[1] = model[3] = nn.Identity()
    return model.to(device).train()


def fitting(model, device="cpu", count=16):
    """Labels that the model gets right, which leaves every attack something to do."""
    x = 0.2 + 0.6 * batch(count, device=device)[0].to(next(model.parameters()).dtype)
    return x, model(x).argmax(1)


def normalised(x):
    return (x - x.new_tensor(MEAN).view(3, 1, 1)) / x.new_tensor(STD).view(3, 1, 1)


def learn(criterion, *batches, seed=0):
    torch.manual_seed(seed)
    losses = []
    for x, y in batches:
        losses.append(criterion(x, y))
        losses[-1].backward()
    return torch.stack(losses).detach()


def state_of(criterion):
    return copy.deepcopy(criterion.state_dict())


@pytest.mark.parametrize("threat", [Linf(0.05), L2(0.4)], ids=str)
@pytest.mark.parametrize("labels", ["hard", "mixup"])
def test_the_loss_is_that_of_plain_pytorch(name, make, watch, device, threat, labels):
    model = network(device).double()
    x, y = fitting(model, device)
    criterion, seen = make(model, (x, y), threat=threat), watch(model)
    if labels == "mixup":
        y = torch.lerp(F.one_hot(y, 5).double(), F.one_hot((y + 1) % 5, 5).double(), 0.3)
    learn(criterion, (x, y))
    found, perturbed = criterion(x, y), seen[-1][-len(x) :]
    sizes = [threat.norm(change) / threat.eps for change in perturbed - x]
    assert 0.05 < max(sizes) <= 1 + 1e-6

    logits = model(x), model(perturbed)
    clean, attacked = (F.cross_entropy(z, y, label_smoothing=0.1) for z in logits)
    if name == "trades":
        divergence = F.kl_div(logits[1].log_softmax(1), logits[0].softmax(1), reduction="batchmean")
        expected = clean + 6 * divergence
    else:
        shares = {"shared": 0.7, "adversarial": 0.7, "fixed-pool": 0.5, "fictitious-play": 0.25}
        expected = torch.lerp(clean, attacked, shares.get(name, 1.0))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, model.parameters()) for loss in (found, expected))
    )


def test_one_hot_labels_are_class_indices(make, device):
    model = network(device).double()
    x, y = fitting(model, device)
    hard, soft = (learn(make(model, (x, y)), *[(x, t)] * 2) for t in (y, F.one_hot(y, 5)))
    torch.testing.assert_close(hard, soft)


@pytest.mark.parametrize("threat", [Linf(0.05), L2(0.4)], ids=str)
def test_the_radius_is_in_pixels_however_the_images_are_scaled(make, watch, device, threat):
    model = network(device).double()
    x, _ = fitting(model, device)
    wide = threat.sized(255 * threat.eps)
    for scaled, options, pixel in [
        (normalised(x), {"threat": threat, "mean": MEAN, "std": STD}, x.new_tensor(STD)),
        (255 * x, {"threat": wide, "bounds": (0, 255)}, x.new_tensor([1 / 255])),
    ]:
        twin = copy.deepcopy(model)
        seen, labels = watch(twin), twin(scaled).argmax(1)
        learn(make(twin, (scaled, labels), **options), *[(scaled, labels)] * 2)
        changes = (seen[-1][-len(x) :] - scaled) * pixel.view(-1, 1, 1)
        assert 0.05 < max(map(threat.norm, changes)) / threat.eps <= 1 + 1e-6


def test_batches_may_be_ragged_tiny_or_of_another_size(make, watch, device):
    model = network(device)
    x, y = fitting(model, device, 32)
    criterion, seen = make(model, (x, y), threat=L2(0.4)), watch(model)
    for images in (x, x[:15], x[:3], x[:1], F.interpolate(x, 12), x[:0], x):
        loss = learn(criterion, (images, y[: len(images)]))
        assert loss > 0 if len(images) else loss == 0
        changes = seen[-1][len(seen[-1]) - len(images) :] - images
        assert (changes.flatten(1).norm(dim=1) <= 0.4001).all()


def test_dense_labels_with_void(name, make, device):
    model, (x, y) = network(device, dense=True), batch(8, dense=True, device=device)
    y[:, 0] = 255
    if name in POOLS:
        with pytest.raises(ValueError, match="classification only"):
            make(model, (x, y))(x, y)
        return
    plain = F.cross_entropy(model(x), y, ignore_index=255, label_smoothing=0.1)
    torch.testing.assert_close(make(model, None, threat=Linf(0))(x, y), plain)
    assert learn(make(model, None), (x, y), (x, y))[-1] != plain


def test_saved_copied_and_loaded_it_goes_on_alike(make, device):
    model = network(device)
    data = fitting(model, device)
    owner = nn.ModuleDict({"model": model, "criterion": make(model, data)})
    learn(owner.criterion, data, data)
    assert not list(owner.criterion.parameters())
    weights = [key for key in owner.state_dict() if key.endswith(("weight", "bias"))]
    assert weights == [f"model.{key}" for key in model.state_dict()]

    torch.save(owner, file := io.BytesIO())
    file.seek(0)
    twins = [copy.deepcopy(owner), torch.load(file, weights_only=False)]
    blank = network()
    twins.append(nn.ModuleDict({"model": blank, "criterion": make(blank, data)}))
    twins[-1].load_state_dict(owner.state_dict())
    assert all(state.device == device for state in twins[-1].to(device).buffers())
    expected = learn(owner.criterion, *[data] * 5, seed=1)
    for twin in twins:
        assert twin.criterion.model is twin.model
        torch.testing.assert_close(learn(twin.criterion, *[data] * 5, seed=1), expected)
        torch.testing.assert_close(twin.state_dict(), owner.state_dict())


def test_the_model_may_own_its_criterion(make):
    model, twin = (Then(copy.deepcopy(inner)) for inner in [network()] * 2)
    data = fitting(model)
    model.criterion = make(model, data)
    expected = learn(make(twin, data), *[data] * 7)
    torch.testing.assert_close(learn(model.criterion, *[data] * 7), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_nothing_is_fitted_to_images_that_are_not_learnt_from(make, device, mode):
    model = network(device)
    data, validation = fitting(model, device), fitting(model, device, 24)
    criterion = make(model, data)
    with mode():
        assert criterion(*validation) > 0  # As Lightning does before the first step.
    learn(criterion, *[(data[0][:6], data[1][:6])] * 2)
    before = state_of(criterion)
    with mode():
        criterion(*validation)
    torch.testing.assert_close(criterion.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("threat", [Linf(0.05), L2(0.4)], ids=str)
def test_a_grad_scaler_and_accumulation_change_nothing(make, device, threat):
    model, results = network(device), []
    data = fitting(model, device)
    for scale in (1.0, 256.0):
        twin = copy.deepcopy(model)
        criterion = make(twin, data, threat=threat, fast=False)
        scaler = torch.amp.GradScaler(device.type, scale)
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        torch.manual_seed(0)
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16):
                loss = criterion(*data)
            loss /= 2
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        results.append((twin.state_dict(), criterion.state_dict()))
    torch.testing.assert_close(*results)
    assert not torch.equal(twin[0].weight, model[0].weight)
    assert all(state.any() for state in criterion.buffers())


def test_a_model_in_half_precision_keeps_its_state_in_float32(make, device):
    model = network(device).bfloat16()
    data = fitting(model, device)
    criterion = make(model, data, weight=torch.ones(5)).bfloat16()
    with torch.inference_mode():
        criterion(*data)
    assert learn(criterion, data, data).isfinite().all() and model[0].weight.grad.any()
    assert all(state.dtype != torch.bfloat16 for state in criterion.buffers())


def test_an_overflow_in_float16_leaves_the_state_finite(make, device):
    model = network(device)
    data = fitting(model, device)
    criterion = make(model, data, threat=L2(0.4))
    with torch.autocast(device.type, torch.float16):
        loss = criterion(*data)
    torch.amp.GradScaler(device.type, 2.0**40).scale(loss).backward()
    assert not model[0].weight.grad.isfinite().all()
    assert all(state.isfinite().all() for state in criterion.buffers())


@pytest.mark.parametrize("whole", [False, True])
def test_the_model_or_the_whole_criterion_may_be_compiled(make, device, whole):
    torch.compiler.reset()
    model, graphs = network(device), []
    data = fitting(model, device)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    eager = make(model, data, fast=False)
    criterion = make(model if whole else torch.compile(model, backend=backend), data, fast=False)
    compiled = torch.compile(criterion, backend=backend) if whole else criterion
    torch.testing.assert_close(learn(compiled, *[data] * 3), learn(eager, *[data] * 3))
    torch.testing.assert_close(criterion.state_dict(), eager.state_dict())
    assert len(graphs) == 1


def test_random_erasing_trains_but_a_wrong_normalisation_is_refused(make, watch, device):
    erasing = pytest.importorskip("timm.data.random_erasing").RandomErasing
    model = network(device)
    pixels, y = fitting(model, device)
    x = erasing(1.0, min_area=0.3, mode="pixel", device=device)(normalised(pixels))
    x[0, 0, 0, 0] = -4
    criterion, seen = make(model, (x, model(x).argmax(1)), mean=MEAN, std=STD), watch(model)
    assert learn(criterion, (x, y), (x, y)).isfinite().all()
    changes = (seen[-1][-len(x) :] - x) * x.new_tensor(STD).view(3, 1, 1)
    assert 0 < changes.abs().max() <= 0.05001
    for images, options in [
        (x, {}),
        (255 * pixels, {"mean": MEAN, "std": STD}),
        (normalised(pixels), {"mean": 0.5, "std": 0.5}),
    ]:
        with pytest.raises(ValueError, match="mean="):
            make(model, (images, y), **options)(images, y)


def test_mistakes_are_named(make):
    model = network()
    x, y = data = fitting(model)
    with pytest.raises(ValueError, match="8/255"):
        make(model, data, threat=None, eps=8)
    with pytest.raises(TypeError, match="either eps"):
        make(model, data, threat=None)
    with pytest.raises(ValueError, match=r"\b7\b"):
        make(model, data)(x, torch.full_like(y, 7))
    with pytest.raises(ValueError, match="sum to 1"):
        make(model, data)(x, torch.ones(len(x), 5))
