"""What each defense does to a batch before the model learns from it."""

import math

import torch
from torch import Tensor, nn

from sat_ext import ops
from sat_ext.attacks import Pgd, PgdSettings, Steps
from sat_ext.attacks.deepfool import DeepFool
from sat_ext.attacks.heap import HeapAdversary
from sat_ext.attacks.method import Hints
from sat_ext.attacks.problem import Problem
from sat_ext.data import Splits
from sat_ext.runtime import ranks
from sat_ext.runtime.pixels import PixelSpace
from sat_ext.tasks import Classification
from sat_ext.threats import Linf
from sat_ext.training.settings import Settings

# A model that sees one large radius alone learns to tell those images apart, and stays open below.
_LEAST_RADIUS = 0.35
# Steps along one heap's gradient alone leave noise, and miss the drawings that a long attack finds.
_WARM_MOMENTUM = 0.7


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
        self.sigma = settings.sigma or 0.0
        """The weight in the loss of what `perturb` returns, beside the clean batch."""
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
            self.settings.steps or 1,
            step_size=self.settings.step_size,
            across_ranks=True,
            fast=self.settings.fast,
        )

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        return self._adversary(x, y)


class Warm(Defense):
    """A pool of lasting perturbations, each aimed at one class, on a share of the batch.

    A few of them at a time get a random radius and a step on the heap that they then perturb. They
    are strong because they last, as in meta adversarial training (Metzen et al. 2021). They have
    targets because a universal attack mostly drives all images to one class.
    """

    def _set_up(self) -> None:
        settings, world = self.settings, ranks.world_size()
        batch = (settings.batch_size or 1) // world
        # Every heap spans all ranks, so their pools stay equal.
        part = math.ceil((settings.sharedness or 1) / world)
        self._heaps = min(max(round(self.sigma * batch / part), 1), batch // part)
        size = settings.pool_size or max(2 * self.data.classes, self._heaps)
        if self._heaps > size:
            raise ValueError(f"pool_size {size} is too small for {self._heaps} heaps a batch")
        self.sigma = float(self.sigma > 0)  # The batch that `perturb` returns is the mixture.
        self._rule = PgdSettings(
            Classification(targeted=True).objective(),
            part,
            follows_sum=True,
            reduce=ranks.sum_over_ranks if world > 1 else None,
        )
        self._ascent = Pgd(self.model, Classification(), settings.fast)
        self._step = self.eps / 2 if settings.step_size is None else settings.step_size
        self._targets = torch.arange(size, device=self.device) * self.data.classes // size
        self._decays = torch.full((settings.steps or 1,), _WARM_MOMENTUM, device=self.device)
        for name in ("pool", "momentum"):
            self.state[name] = torch.zeros(size, *self.data.shape, device=self.device)

    def perturb(self, x: Tensor, y: Tensor) -> Tensor:
        pool, momentum, part = self.state["pool"], self.state["momentum"], self._rule.sharedness
        count = self._heaps * part
        rows = torch.rand(len(pool), device=x.device).topk(self._heaps).indices
        scale = pool.new_empty(self._heaps, 1, 1, 1).uniform_(_LEAST_RADIUS, 1)
        sizes = (scale * self._step).expand(len(self._decays), *scale.shape)
        targets = self._targets[rows].view(-1, *[1] * y.ndim).expand(-1, part, *y.shape[1:])
        delta, total = self._ascent(
            self._rule,
            Linf(self.eps).ball(PixelSpace(), x).with_radius(scale * self.eps),
            Steps(sizes, self._decays),
            pool[rows] * scale,
            x[:count],
            (targets.flatten(0, 1),),
            momentum[rows],
        )
        pool.index_copy_(0, rows, delta / scale)
        momentum.index_copy_(0, rows, total)
        mixed = x.clone()
        ops.heap_apply(x[:count], delta, part, out=mixed[:count])
        return mixed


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
            problem = Problem(
                self.model, images, Linf(self.eps), Classification(), fast=self.settings.fast
            )
            found = attack.fit(problem, problem.ball, Hints())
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
    "warm": Warm,
    "fixed-pool": Pool,
    "fictitious-play": Pool,
    "free": Free,
}
