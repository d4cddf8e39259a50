"""Working on a batch that is spread over the processes of `torch.distributed`."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sat_ext import ops

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def sum_over_ranks(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
    return tensor


def from_first_rank(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor, 0)
    return tensor


def first_rank_value(value: T) -> T:
    """The first rank's value of any Python object."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


def values_of_all(value: T) -> list[T]:
    """Every rank's value of any Python object."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def own_rows(heaps: Tensor, parts: int, rows: int) -> Tensor:
    """The heap of each of this rank's `rows`, where `parts` consecutive rows make one heap."""
    first = rank() * rows
    return heaps[torch.arange(first, first + rows, device=heaps.device) // parts]


def sum_parts(rows: Tensor, parts: int) -> Tensor:
    """Replace each row by the sum of its heap, whose other rows may be on other ranks."""
    gathered = rows.new_empty((world_size() * len(rows), *rows.shape[1:]))
    dist.all_gather(list(gathered.split(len(rows))), rows.contiguous())
    return own_rows(ops.heap_sum(gathered, parts), parts, len(rows))


@dataclass(frozen=True)
class Ranks:
    """The processes that make a call together: all of them, or this one alone."""

    rank: int = 0
    world: int = 1

    @classmethod
    def of(cls, across_ranks: bool) -> "Ranks":
        return cls(rank(), world_size()) if across_ranks else cls()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's value of something random."""
        return from_first_rank(tensor) if self.world > 1 else tensor

    def sum(self, tensor: Tensor) -> Tensor:
        return sum_over_ranks(tensor) if self.world > 1 else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's rows, end to end."""
        return torch.cat(values_of_all(tensor)) if self.world > 1 else tensor
