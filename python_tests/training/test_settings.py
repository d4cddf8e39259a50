import subprocess
import sys

import pytest
import torch

from sat_ext.training.settings import Settings


def resolve(settings, dense=False, trained=False):
    return settings.resolved(dense=dense, trained=trained, shift=4, flip=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "sharde"}, "defense must be 'none', 'shared'"),
        ({"eps": 8}, "8/255"),
        ({"eps": -1, "norm": "l2"}, "eps must be greater"),
        ({"norm": "l2"}, "give eps"),
        ({"norm": "l1"}, "norm must be 'linf' or 'l2'"),
        ({"milestones": 5}, "milestones must be a valid tuple"),
        ({"eps": "8/255"}, "eps must be"),
        ({"sigma": float("nan")}, "sigma must be a finite number, not nan"),
        ({"epochs": 0}, "epochs must be greater than or equal to 1, not 0"),
        ({"batch_size": 1.5}, "batch_size must be a valid integer"),
        ({"pool_passes": None}, "pool_passes must be"),
        ({"steps": True}, "steps must be"),
        ({"lr": 0}, "lr must be greater than 0"),
        ({"flip": "no"}, "flip must be a valid boolean"),
        ({"optimizer": "adam", "momentum": 1}, "momentum must be"),
        ({"milestones": [5]}, "step schedule"),
        ({"schedule": "step", "milestones": [5, 3]}, "rising"),
        ({"defense": "adversarial", "sharedness": 8}, "sharedness must be 1"),
        ({"sharedness": 64, "batch_size": 32}, "more than a batch of 32"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        resolve(Settings(**options))


def test_defaults_are_the_papers():
    shared, pool, play = (resolve(Settings(d)) for d in ("shared", "fixed-pool", "fictitious-play"))
    assert (shared.sharedness, shared.sigma, shared.eps) == (64, 0.7, 14 / 255)
    assert (pool.pool_size, pool.pool_images, pool.pool_epochs) == (10, 10_000, 5)
    assert (pool.epochs, pool.sigma) == (25, 0.5)
    assert (play.pool_size, play.pool_images, play.pool_epochs) == (1, None, 1)
    assert (play.epochs, play.sigma) == (45, 0.25)


def test_a_defense_reads_the_settings_that_its_constructor_names():
    assert Settings("none").used() == []
    assert Settings("free").used() == ["norm", "eps", "sigma"]
    assert Settings("trades").used() == ["norm", "eps", "sharedness", "beta", "steps", "step_size"]
    trades, warm = resolve(Settings("trades")), resolve(Settings("warm", norm="l2", eps=3))
    assert (trades.beta, trades.sigma, trades.sharedness, trades.steps) == (6, None, 1, 10)
    assert (warm.eps, warm.sigma, warm.sharedness, warm.steps) == (3, 0.375, 16, 1)


def test_defaults_follow_the_model_and_the_data():
    assert resolve(Settings()).lr == 0.15
    assert resolve(Settings(), trained=True).lr == 0.03
    assert resolve(Settings(fine_tune=False), trained=True).lr == 0.15
    dense = resolve(Settings(flip=False), dense=True)
    assert (dense.batch_size, dense.sharedness, dense.shift, dense.flip) == (8, 8, 4, False)
    assert resolve(dense, trained=True) == dense
    assert resolve(Settings("none", sigma=0.5)).sigma == 0


def test_step_schedule_matches_torch():
    settings = resolve(Settings(epochs=9, lr=0.5, schedule="step", milestones=[3, 7]))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    for epoch in range(9):
        assert settings.learning_rate(epoch + 0.5) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_triangle_and_its_rounds():
    whole = resolve(Settings(epochs=10, lr=1.0))
    assert [whole.learning_rate(e) for e in (1, 2, 6, 9)] == pytest.approx([0.5, 1, 0.5, 0.125])
    rounds = resolve(Settings("fixed-pool", epochs=12, lr=1.0))
    assert [rounds.learning_rate(e) for e in (1, 3, 6, 10.4)] == pytest.approx([1, 0.5, 1, 1])


def test_neither_settings_nor_the_command_line_import_torch():
    code = "import sys, sat_ext.cli, sat_ext.results; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
