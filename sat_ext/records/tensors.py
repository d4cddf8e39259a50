"""The one way in which tensors are stored: a safetensors file with a version and a checksum."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from sat_ext.files import write_file
from sat_ext.records.versions import Json, Migrations, upgraded


@dataclass(frozen=True)
class TensorFormat:
    """A kind of file that holds named tensors, and facts about them as JSON."""

    kind: str
    migrations: Migrations = ()
    """They are applied to the facts."""
    library: str = "torch"
    """Whose tensors are read and written: `torch` or `numpy`."""
    one_entry: bool = False
    """Keep all metadata under `sat_ext`. Only then do equal contents give equal bytes."""

    def write(self, path: str | os.PathLike[str], tensors: Mapping[str, Any], facts: Json) -> None:
        """A crash leaves an earlier file at `path` as it was."""
        plain = {name: _plain_copy(tensors[name]) for name in sorted(tensors)}
        version, facts = len(self.migrations) + 1, {**facts, "checksum": checksum(plain.values())}
        metadata = {"format": f"sat_ext.{self.kind}", "version": str(version)}
        metadata["facts"] = json.dumps(facts)
        if self.one_entry:
            metadata = {"sat_ext": json.dumps({"format_version": version, **facts})}
        write_file(path, import_module(f"safetensors.{self.library}").save(plain, metadata))

    def read(self, path: str | os.PathLike[str]) -> tuple[dict[str, Any], Json]:
        """The tensors, on the CPU, and the facts in today's version."""
        if os.path.isdir(path):
            raise IsADirectoryError(f"{path} is a folder: name the {self.kind}'s file in it")
        try:
            with safe_open(os.fspath(path), self.library) as file:
                version, facts = self._header(file.metadata() or {})
                # Copies, so that nothing stays mapped to a file that may be replaced.
                tensors = {name: _plain_copy(file.get_tensor(name)) for name in sorted(file.keys())}
            if (stored := facts.pop("checksum", None)) not in (None, checksum(tensors.values())):
                raise SafetensorError(f"its contents no longer have the checksum {stored}")
            return tensors, upgraded(facts, version, self.migrations)
        except (SafetensorError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is damaged or is no safetensors file: {error}") from error
        except (ValueError, KeyError) as error:
            raise ValueError(f"{path}: {error}") from error

    def read_facts(self, path: str | os.PathLike[str]) -> Json | None:
        """The facts alone, which is quick. None if sat_ext did not write the file."""
        try:
            with safe_open(os.fspath(path), self.library) as file:
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"it is damaged or is no safetensors file: {error}") from error
        if "sat_ext" not in metadata and not metadata.get("format", "").startswith("sat_ext."):
            return None
        version, facts = self._header(metadata)
        return upgraded(facts, version, self.migrations)

    def _header(self, metadata: dict[str, str]) -> tuple[int, Json]:
        if self.one_entry and "sat_ext" in metadata:
            facts = json.loads(metadata["sat_ext"])
            return facts.pop("format_version"), facts
        if metadata.get("format") != f"sat_ext.{self.kind}":
            raise ValueError(f"it is not a {self.kind} saved by sat_ext")
        return int(metadata["version"]), json.loads(metadata.get("facts", "{}"))


def checksum(tensors: Iterable[Any]) -> int:
    """The CRC-32 of the elements of some arrays or tensors. Stored files hold such numbers."""
    total = 0
    for tensor in tensors:
        if not isinstance(tensor, np.ndarray):  # As bytes, since NumPy has no bfloat16.
            tensor = tensor.cpu().flatten().contiguous().view(import_module("torch").uint8).numpy()
        total = zlib.crc32(np.ascontiguousarray(tensor).data, total)
    return total


def _plain_copy(tensor: Any) -> Any:
    """Safetensors takes neither strided nor tied tensors."""
    if isinstance(tensor, np.ndarray):
        return tensor.copy(order="C")
    layout = import_module("torch").contiguous_format
    return tensor.detach().to("cpu", copy=True, memory_format=layout).contiguous()
