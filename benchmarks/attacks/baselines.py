"""The loops that a user writes without this package, stock and tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sat_ext.accelerator.capture import Replayer
from sat_ext.tasks import PAPER_CAP
from sat_ext.tasks.logits import logits_of

from .workloads import Setup, Work


@dataclass(frozen=True)
class Tuning:
    bf16: bool = False
    """Autocast and channels-last."""
    compile: bool = False
    graph: bool = False

    def prepare(self, model: nn.Module) -> nn.Module:
        model = model.to(memory_format=torch.channels_last) if self.bf16 else model
        return torch.compile(model, dynamic=False) if self.compile else model

    def lay_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last) if self.bf16 else x

    def autocast(self, x: Tensor) -> torch.autocast:
        return torch.autocast(x.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def replayed(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        replayer = Replayer(lambda *tensors: (function(*tensors),), warm_up=2)

        def replay(*tensors: Tensor) -> Tensor:
            (result,) = replayer(*tensors)
            if replayer.failure:
                raise RuntimeError(f"not captured: {replayer.failure}")
            return result

        return replay if self.graph else function


def tunings(setup: Setup, work: Work) -> dict[str, Tuning]:
    found = {"stock": Tuning(), "tuned": Tuning(True)}
    if setup.compiles(work):
        found["tuned, compiled"] = Tuning(True, True)
    if setup.device.type == "cuda":
        found["tuned, graph"] = Tuning(True, graph=True)
        if setup.compiles(work):
            found["tuned, compiled, graph"] = Tuning(True, True, True)
    return found


def attacking(model: nn.Module, tuning: Tuning, attack: bool) -> None:
    model.train(not attack)
    if tuning.bf16:  # Or a compiled backward pass would compute the weights' gradients too.
        model.requires_grad_(not attack)


def ascend(model, tuning, delta, x, y, size, eps, cap) -> Tensor:
    x_adv = tuning.lay_out(perturbed(x, delta)).requires_grad_()
    with tuning.autocast(x):
        loss = F.cross_entropy(logits_of(model(x_adv)), y, reduction="none")
    (grad,) = torch.autograd.grad((loss if cap is None else loss.clamp(max=cap)).sum(), x_adv)
    return (delta + size * grad.unflatten(0, (len(delta), -1)).sum(1).sign()).clamp(-eps, eps)


def perturbed(x: Tensor, delta: Tensor) -> Tensor:
    return (x.unflatten(0, (len(delta), -1)) + delta[:, None]).clamp(0, 1).flatten(0, 1)


def heap_attack(model: nn.Module, tuning: Tuning, work: Work, x: Tensor, y: Tensor) -> Tensor:
    attacking(model, tuning, True)
    delta = torch.empty_like(x[: len(x) // work.sharedness]).uniform_(-1, 1) * work.eps
    for _ in range(work.steps):
        delta = ascend(model, tuning, delta, x, y, 2 * work.eps / work.steps, work.eps, work.cap)
    return perturbed(x, delta)


def shared_loss(model: nn.Module, tuning: Tuning, work: Work, x: Tensor, y: Tensor) -> Tensor:
    images = torch.cat([x, heap_attack(model, tuning, work, x, y)])
    attacking(model, tuning, False)
    with tuning.autocast(x):
        halves = logits_of(model(tuning.lay_out(images))).chunk(2)
        clean, attacked = (F.cross_entropy(half, y, label_smoothing=0.1) for half in halves)
    return 0.3 * clean + 0.7 * attacked


def paper_search(model: nn.Module, tuning: Tuning, fit, test) -> Callable[[], float]:
    """Ten halvings, each with 200 steps of S-PGD on batches of 16. Scores are in float32."""
    runner, (x, y) = tuning.prepare(model), fit
    attacking(runner, tuning, True)
    step = tuning.replayed(lambda *tensors: ascend(runner, tuning, *tensors, PAPER_CAP))
    shares = 0.975 ** torch.arange(200, device=x.device)
    shares *= 4 / shares.sum()

    def search(halvings: int = 10, steps: int = 200) -> float:
        low, high = 0.0, 1.0
        for _ in range(halvings):
            eps = x.new_tensor((low + high) / 2)
            delta = torch.empty_like(x[:1]).uniform_(-1, 1) * eps
            for share in shares[:steps]:
                rows = torch.randint(len(x), (16,), device=x.device)
                delta = step(delta, x[rows], y[rows], share * eps, eps)
            with torch.no_grad():
                logits = torch.cat([model(part) for part in perturbed(test[0], delta).split(128)])
            succeeds = (logits.argmax(1) != test[1]).float().mean() >= 0.75
            low, high = (low, eps.item()) if succeeds else (eps.item(), high)
        return high

    return search


def library_attacks(work: Work) -> dict[str, Callable[[], Callable[[], Tensor]]]:
    """PGD from the libraries that are installed. They have neither heaps nor a cap."""
    size = 2 * work.eps / work.steps

    def with_torchattacks():
        import torchattacks

        attack = torchattacks.PGD(work.model(), work.eps, size, work.steps)
        return lambda: attack(work.x, work.y)

    def with_art():
        from art.attacks.evasion import ProjectedGradientDescent
        from art.estimators.classification import PyTorchClassifier

        classifier = PyTorchClassifier(
            work.model(),
            nn.CrossEntropyLoss(),
            work.x.shape[1:],
            nb_classes=10,
            clip_values=(0, 1),
            device_type="gpu" if work.x.is_cuda else "cpu",
        )
        options = {"num_random_init": 1, "batch_size": len(work.x), "verbose": False}
        attack = ProjectedGradientDescent(
            classifier, eps=work.eps, eps_step=size, max_iter=work.steps, **options
        )
        x, y = work.x.cpu().numpy(), work.y.cpu().numpy()
        return lambda: torch.from_numpy(attack.generate(x, y)).to(work.x.device)

    known = {"torchattacks": ("torchattacks", with_torchattacks), "ART": ("art", with_art)}
    return {name: build for name, (package, build) in known.items() if find_spec(package)}
