import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sat_ext import HeapAdversary, Perturbation, evaluate

from ..toys import batch, convnet, halfspace


def one_hot(predictions, classes):
    """Images on which `nn.Identity` predicts these."""
    return nn.functional.one_hot(torch.tensor(predictions), classes).movedim(-1, 1).float()


def test_classification_by_hand(device):
    x, y = one_hot([0, 0, 1, 2, 2], 3) * 0.5, torch.tensor([0, 1, 1, 2, 0])
    towards_two = Perturbation(torch.tensor([-0.3, 0.0, 0.3]), 0.3, target=torch.tensor(2))
    scores = evaluate(nn.Identity(), (x.to(device), y), towards_two)  # It predicts 2, 2, 1, 2, 2.
    assert (scores.clean_accuracy, scores.accuracy, scores.error_rate) == (0.6, 0.4, 0.6)
    assert (scores.fooling_rate, scores.target_rate, scores.predicted) == (0.4, 0.8, (0, 1, 4))
    assert scores.entropy == pytest.approx(0.721928)
    # Wilson's interval for 4 of 5.
    assert scores.interval == pytest.approx((0.375535, 0.963776), abs=1e-6)


def test_segmentation_by_hand(device):
    x = one_hot([[[0, 0], [1, 1]], [[2, 2], [2, 2]], [[0, 1], [1, 2]]], 4)
    y = torch.tensor([[[0, 1], [1, 1]], [[255, 255], [255, 255]], [[0, 1], [255, 0]]])
    scores = evaluate(nn.Identity(), (x.to(device), y[:, None].to(torch.uint8)))
    assert scores.accuracy == 5 / 7 and scores.class_iou == (2 / 4, 3 / 4, 0.0, None)
    assert scores.mean_iou == pytest.approx(1.25 / 3) and scores.images == 3


def test_pixels_that_agree_are_no_more_evidence_than_their_image():
    predictions, y = torch.tensor([0, 0, 1, 1, 1]), torch.zeros(5, dtype=torch.long)
    single = evaluate(nn.Identity(), (one_hot(predictions.tolist(), 2), y))
    dense = [labels.view(5, 1, 1).expand(5, 9, 9) for labels in (predictions, y)]
    scores = evaluate(nn.Identity(), (one_hot(dense[0].tolist(), 2), dense[1]))
    assert scores.interval == pytest.approx(single.interval)


def test_no_perturbation_fools_nothing_and_every_image_counts():
    model, (x, y) = convnet().train(), batch(11)
    loader = DataLoader(TensorDataset(x, y), 5, drop_last=True)
    scores = evaluate(model, loader, Perturbation(torch.zeros(3, 8, 8), 0.0))
    assert model.training and scores.fooling_rate == 0 and scores.images == 11
    assert scores.error_rate == pytest.approx(
        (model.eval()(x).argmax(1) != y).float().mean().item()
    )


def test_the_data_may_be_in_another_space():
    model, _, (x, y), distances = halfspace()
    uap = Perturbation(0.1 * model[1].weight[1].detach().sign().view(1, 4, 4), 0.1)
    with torch.no_grad():
        model[1].weight /= 255
    scores = evaluate(model, (x * 255, y), uap, bounds=(0, 255))
    assert scores.error_rate == pytest.approx((distances < 0.1).float().mean().item())


def test_a_heap_adversary_attacks_each_batch():
    model, _, test, distances = halfspace()
    scores = evaluate(model, test, HeapAdversary(model, 0.1, 3, fast=False))
    assert scores.error_rate == pytest.approx((distances < 0.1).float().mean().item())


@pytest.mark.parametrize(("label", "words"), [(5, "label 5 is not one of"), (255, "void")])
def test_labels_that_cannot_be_scored(device, label, words):
    x, y = batch(device=device)
    with pytest.raises(ValueError, match=words):
        evaluate(convnet().to(device), (x, y.fill_(label)))


def test_void_is_no_agreement_where_it_is_also_a_class():
    x, scene = one_hot([[[0, 0], [1, 2]]], 3), torch.tensor([[0, 0], [1, 1]])
    uap = Perturbation(torch.zeros(3, 2, 2), 0.0, target=scene)
    assert evaluate(nn.Identity(), x, uap, ignore_index=0).target_rate == 0.5


def test_another_models_target_is_refused():
    with pytest.raises(ValueError, match="7 is not one of the model's 5 classes"):
        evaluate(convnet(), batch(), Perturbation(torch.zeros(3, 8, 8), 0, target=torch.tensor(7)))


def test_nan_is_no_prediction():
    x, y = one_hot([0, 0], 3), torch.zeros(2, dtype=torch.long)
    with pytest.raises(ValueError, match="NaN"):
        evaluate(nn.Threshold(0.5, float("nan")), (x, y))
