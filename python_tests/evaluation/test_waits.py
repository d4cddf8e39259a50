"""How often the host waits for the GPU, which needs no clock to tell."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from sat_ext import L2, HeapAdversary, Linf, evaluate, universal_attack
from sat_ext.accelerator import Accelerator

from ..toys import batch, convnet


@pytest.mark.parametrize("attack", ["none", "universal", "adversary"])
@pytest.mark.parametrize("dense", [False, True])
def test_evaluate_waits_once_a_batch(gpu, attack, dense):
    model = convnet(dense=dense).cuda()
    perturbation = {
        "none": lambda: None,
        "universal": lambda: universal_attack(model, batch(dense=dense), 0.1, budget=20),
        "adversary": lambda: HeapAdversary(model, 0.1, 2, cap=None),
    }[attack]()

    def waits(batches):
        data = DataLoader(TensorDataset(*batch(4 * batches, dense=dense)), 4)
        with gpu.counting() as counts:
            evaluate(model, data, perturbation)
        return counts.waits

    waits(3)
    assert waits(7) - waits(2) == 5 and waits(1) <= 4


@pytest.mark.parametrize("method", ["portfolio", "spgd", "sga"])
@pytest.mark.parametrize("threat", [Linf(0.1), L2(1.0, torch.eye(8))])
def test_an_attack_waits_at_most_once_a_block(gpu, monkeypatch, method, threat):
    model, data, blocks, run = convnet().cuda(), batch(50), [], Accelerator.run

    def counted(*arguments, **options):
        with gpu.counting() as inside:
            result = run(*arguments, **options)
        blocks.append(inside.waits)
        return result

    def waits(budget):
        blocks.clear()
        with gpu.counting() as counts:
            universal_attack(model, data, threat=threat, method=method, budget=budget)
        # Preparing the model and capturing its graphs wait too, but not at every block.
        return counts.waits - sum(blocks), len(blocks)

    monkeypatch.setattr(Accelerator, "run", counted)
    (few_waits, few_blocks), (many_waits, many_blocks) = waits(100), waits(1600)
    assert 0 < many_waits - few_waits <= many_blocks - few_blocks
    assert blocks.count(0) >= len(blocks) / 2
