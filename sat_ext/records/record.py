"""The base of all records: validated when made, with mistakes told in one line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sat_ext.files import plain_json
from sat_ext.records.versions import Json


class Record(BaseModel):
    """Keys that it does not know are kept, so that a task can bring scores of its own."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    @classmethod
    def parse(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            key = ".".join(part for part in error["loc"] if isinstance(part, str))
            if error["type"] == "missing":
                raise ValueError(f"{key} is missing") from None
            if error["type"] == "value_error":  # One of our own sentences.
                raise ValueError(str(error["ctx"]["error"])) from None
            wanted = error["msg"].replace("Input should", f"{key or 'it'} must")
            raise ValueError(f"{wanted}, not {error['input']!r:.80}") from None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def to_json(self) -> Json:
        """Only the keys that were given, as plain values."""
        return plain_json(self.model_dump(exclude_unset=True))


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say where a mistake is: in which file, table or key."""
    try:
        yield
    except ValueError as error:
        unreadable = "not readable as JSON: " * isinstance(error, json.JSONDecodeError)
        raise ValueError(f"{place}: {unreadable}{error}") from error


def difference(old: Json, new: Json) -> str | None:
    """The first value in `new` that is not in `old`. A key that `old` lacks was None."""
    changed = (key for key, value in plain_json(new).items() if old.get(key) != value)
    return next((f"{key}: {old.get(key)}, not {new[key]}" for key in changed), None)
