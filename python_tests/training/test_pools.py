"""The two baselines, which train on pools of DeepFool perturbations."""

import pytest
import torch

import sat_ext
from sat_ext.training.defenses import Pool
from sat_ext.training.settings import Settings


@pytest.mark.parametrize(
    ("defense", "sizes"), [("fixed-pool", [2, 2, 2, 2]), ("fictitious-play", [2, 2, 4, 4])]
)
def test_images_draw_evenly_from_the_rounds_that_are_kept(data, make_model, defense, sizes):
    model, eps = make_model(), 10 / 255
    sat_ext.train(model, data, Settings("none", epochs=3, batch_size=16, lr=0.02))
    settings = Settings(defense, epochs=4, pool_size=2, pool_epochs=2, pool_passes=1)
    settings = settings.resolved(dense=False, trained=True, shift=0, flip=False)
    pool, grey = Pool(model, data, settings, torch.device("cpu")), torch.full((2000, 3, 8, 8), 0.5)
    x, y = data.train.tensors()
    seen = []
    for epoch, size in enumerate(sizes):
        pool.before_epoch(epoch)
        deltas, counts = (pool.perturb(grey, None) - grey).unique(dim=0, return_counts=True)
        assert (counts / 2000).tolist() == pytest.approx([1 / size] * size, abs=0.04)
        assert deltas.abs().max() == pytest.approx(eps, rel=1e-4)
        seen.append({tuple(delta.flatten().tolist()) for delta in deltas})
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert seen[0] <= seen[2] if defense == "fictitious-play" else seen[0].isdisjoint(seen[2])
    loss = torch.nn.functional.cross_entropy
    assert loss(model(pool.perturb(x, y)), y) > loss(model(x), y)


def test_the_fixed_pool_saves_a_model_after_each_round(data, make_model, tmp_path):
    settings = Settings("fixed-pool", epochs=4, pool_size=1, pool_epochs=2, pool_passes=1)
    sat_ext.train(make_model(), data, settings, out=tmp_path)
    first, second, last = (
        (tmp_path / folder / "model.safetensors").read_bytes()
        for folder in ("round-1", "round-2", ".")
    )
    assert first != second == last


def test_segmentation_is_refused(make_data):
    with pytest.raises(ValueError, match="classification only"):
        sat_ext.train(torch.nn.Conv2d(3, 3, 1), make_data(dense=True), Settings("fixed-pool"))
