"""What each defense does to a batch before the model learns from it."""

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.heap import HeapAdversary
from sat_ext.attacks.method import Hints
from sat_ext.attacks.problem import Problem
from sat_ext.data import Splits
from sat_ext.runtime import ranks
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.training.settings import Settings


class Defense:
    """No defense, and what the loop asks of every other.

    `perturb` and `after_backward` may be replayed as a CUDA graph, so they never wait for the
    device, and whatever changes between steps is written in place into a tensor of `state`.
    """

    def __init__(
        self, model: nn.Module, data: Splits, settings: Settings, device: torch.device
    ) -> None:
        self.model, self.data, self.settings, self.device = model, data, settings, device
        self.eps = settings.eps or 0.0
        self.state: dict[str, Tensor] = {}
        """What a checkpoint keeps."""
        self._set_up()

    def _set_up(self) -> None:
        pass

    def before_epoch(self, epoch: int) -> None:
        pass

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        return x

    def after_backward(self) -> None:
        pass


class Shared(Defense):
    """Fresh perturbations from the heap adversary, whose heaps are cut from the global batch."""

    def _set_up(self) -> None:
        self._adversary = HeapAdversary(
            self.model,
            self.eps,
            self.settings.sharedness or 1,
            self.settings.steps,
            step_size=self.settings.step_size,
            across_ranks=True,
            fast=self.settings.fast,
        )

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        return self._adversary(x, y)


class Free(Defense):
    """One lasting perturbation, moved by the training pass's own gradient (Shafahi et al. 2020)."""

    def _set_up(self) -> None:
        self._delta = self.state["delta"] = torch.zeros(1, *self.data.shape, device=self.device)
        self._images: Tensor | None = None

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        self._images = ops.heap_apply(x, self._delta, len(x)).requires_grad_()
        return self._images.clone()  # Some models change their input in place.

    def after_backward(self) -> None:
        images, self._images = self._images, None
        if images is not None and images.grad is not None:
            grad = ops.heap_sum(images.grad, len(images), skip_nonfinite=True)
            ops.sign_step_(self._delta, ranks.sum_over_ranks(grad), self.eps, self.eps)


class Pool(Defense):
    """Each image draws from a pool of DeepFool perturbations, to which each round adds.

    The fixed pool forgets earlier rounds (Moosavi-Dezfooli et al. 2017), and fictitious play
    keeps them (Perolat et al. 2018).
    """

    def _set_up(self) -> None:
        if self.data.dense:
            raise ValueError(f"the {self.settings.defense} defense is for classification only")
        self._size, self._epochs = self.settings.pool_size or 1, self.settings.pool_epochs or 1
        grows = self.settings.defense == "fictitious-play"
        self._rounds_kept = -(-(self.settings.epochs or 1) // self._epochs) if grows else 1
        pool = torch.zeros(self._rounds_kept * self._size, *self.data.shape, device=self.device)
        self.state = {"pool": pool, "filled": pool.new_zeros((), dtype=torch.int64)}

    def before_epoch(self, epoch: int) -> None:
        if epoch % self._epochs:
            return
        attack = DeepFool(passes=self.settings.pool_passes)
        first = epoch // self._epochs % self._rounds_kept * self._size
        for slot in range(first, first + self._size):
            chosen = torch.randperm(len(self.data.train))[: self.settings.pool_images]
            images = self.data.train.subset(chosen)
            problem = Problem(self.model, images, PixelSpace(), fast=self.settings.fast)
            found = attack.fit(problem, problem.radii([self.eps]), Hints())
            self.state["pool"][slot] = ranks.from_first_rank(found[0])
        self.state["filled"].fill_(first + self._size)

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        # The count stays on the device, where a graph sees it grow.
        draws = torch.randint(2**62, (ranks.world_size(), len(x)), device=x.device)[ranks.rank()]
        return ops.heap_apply(x, self.state["pool"][draws % self.state["filled"]], 1)


DEFENSES: dict[str, type[Defense]] = {
    "none": Defense,
    "shared": Shared,
    "adversarial": Shared,
    "fixed-pool": Pool,
    "fictitious-play": Pool,
    "free": Free,
}
