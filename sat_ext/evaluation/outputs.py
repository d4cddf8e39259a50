"""What every command needs in order to store its results."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from sat_ext.data import Split, Splits, TensorSplit
from sat_ext.data.content import hashes
from sat_ext.evaluation.unseen import reading_of
from sat_ext.records import results
from sat_ext.records.folder import claimed
from sat_ext.records.results import Entry
from sat_ext.records.tensors import checksum
from sat_ext.runtime import ranks


def holding(folder: Path, command: str, **arguments: Any) -> AbstractContextManager[None]:
    """Claim an output folder. Under `torch.distributed` every rank makes the same call."""
    return claimed(
        folder, command, arguments, first_rank=ranks.rank() == 0, share=ranks.first_rank_value
    )


def run_of(command: str, data: Splits, models: list[Entry], **more: Any) -> results.Run:
    described = ("name", "class_names", "dense", "shape", "palette", "validation")
    about = results.Data(
        **{key: getattr(data, key) for key in described},
        id=_data_id(data.test),
        source=data.source and results.data_source(data.source, reading_of(data)),
        notices=list(data.notices),
    )
    return results.Run(command=command, data=about, models=models, **more)


def model_id(model: nn.Module) -> str:
    """The name by which runs know a model, wherever its weights have been moved or copied."""
    # A quantised layer's state also holds tuples of tensors, and dtypes.
    tensors = (t for t in tree_leaves(list(model.state_dict().values())) if torch.is_tensor(t))
    return f"{checksum(t.dequantize() if t.is_quantized else t for t in tensors):08x}"


def _data_id(test: Split) -> str:
    """The same for the same images with the same labels, under any names and in any order."""
    names, order = hashes(test.content_digests()).sort()
    # Reading all the labels of a streamed split would mean decoding all its images.
    rows = order if isinstance(test, TensorSplit) else order[:64]
    return f"{checksum([names, *(test.read(row)[1] for row in rows.tolist())]):08x}"
