"""Fine-tuning on a pool of DeepFool perturbations (Moosavi-Dezfooli et al. 2017)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.heap import require_counts
from sat_ext.attacks.method import Hints
from sat_ext.attacks.problem import Problem
from sat_ext.data import Split
from sat_ext.data.batches import as_batch
from sat_ext.defenses.criterion import Criterion
from sat_ext.runtime import ranks
from sat_ext.runtime.transfer import to_lists
from sat_ext.tasks import Classification
from sat_ext.threats import Ball


class FixedPoolLoss(Criterion):
    """Each image draws from a pool of universal perturbations, which each round replaces.

    Args:
        data: The training set, as a `Dataset` or `(x, y)`, to which the pool is fitted.
        pool_size: How many perturbations a round makes.
        pool_images: How many random images of `data` each is fitted to; None for all.
        pool_epochs: A round lasts until this many times the images of `data` have been learnt from.
        pool_passes: The most passes that DeepFool makes over its images.
        **options: Those of `Criterion`.
    """

    command_defaults: ClassVar = {"eps": 10 / 255, "epochs": 25}
    takes_dense_labels = False
    pool: Tensor

    def __init__(
        self,
        model: nn.Module,
        eps: float | None = None,
        sigma: float = 0.5,
        *,
        data: Any,
        pool_size: int = 10,
        pool_images: int | None = 10_000,
        pool_epochs: int = 5,
        pool_passes: int = 5,
        **options: Any,
    ) -> None:
        super().__init__(model, eps, sigma, **options)
        require_counts(pool_size=pool_size, pool_images=pool_images, pool_epochs=pool_epochs)
        if not isinstance(self.task, Classification):
            raise TypeError("DeepFool seeks class boundaries, which this task does not have")
        if isinstance(data, DataLoader):
            raise TypeError("a pool picks its own images: pass the Dataset, not its DataLoader")
        self.data = TensorDataset(*data) if isinstance(data, tuple) else data
        self.pool_size, self.pool_images, self.pool_epochs = pool_size, pool_images, pool_epochs
        self.capacity, self.method = pool_size, DeepFool(passes=pool_passes)
        self.pool, self.filled = nn.Buffer(torch.empty(0)), nn.Buffer(torch.tensor(0))
        self._seen = 0  # This round's images, counted on the host so that it never has to wait.

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._seen)

    def set_extra_state(self, state: Tensor) -> None:
        self._seen = int(state)

    def start_epoch(self, epoch: int) -> None:
        if epoch % self.pool_epochs == 0:
            self._start_round()

    def perturb(self, x: Tensor, y: Tensor, ball: Ball) -> Tensor:
        over = self._seen >= self.pool_epochs * len(self.data) and torch.is_grad_enabled()
        if over or not len(self.pool):
            self._start_round()
        self.on_backward(lambda: setattr(self, "_seen", self._seen + len(x) * ranks.world_size()))
        draws = torch.randint(2**62, (self.ranks.world, len(x)), device=x.device)
        # The count stays on the device, where a graph sees it grow.
        rows = draws[self.ranks.rank] % self.filled
        ball.project_(delta := self.recall("pool", 0, x)[rows])  # It may be of another size.
        return ball.apply(x, delta, 1)

    @torch.inference_mode(False)
    def _start_round(self) -> None:
        found = torch.cat([self._fit() for _ in range(self.pool_size)])
        self.pool = self.to(found.device).recall("pool", self.capacity, found)
        kept = torch.cat([self.pool[: self.filled], found])[-len(self.pool) :]
        self.pool[: len(kept)] = kept
        self.filled.fill_(len(kept))
        self._seen, self._updates = 0, []

    def _fit(self) -> Tensor:
        chosen = torch.randperm(len(self.data), device="cpu")[: self.pool_images]
        images: Any
        if isinstance(self.data, Split):
            images = self.data.subset(chosen)
        else:
            images = DataLoader(Subset(self.data, chosen.tolist()), 64, collate_fn=self._collate)
        problem = Problem(self.model, images, self.threat, self.task, self.space, fast=self.fast)
        self.method.check(problem)
        return self.ranks.broadcast(self.method.fit(problem, problem.ball, Hints()))

    def _collate(self, examples: list[Any]) -> tuple[Tensor, Any]:
        x, y = as_batch(default_collate(examples))
        return self.within_bounds(x, *to_lists(self.space.summarise(x))), y
