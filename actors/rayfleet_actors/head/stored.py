"""Reads the records that services and pools store: first their format, then their shape."""

import json
from typing import Annotated, Generic, TypeVar

from pydantic import PlainValidator

from rayfleet.errors import InvalidInput, NewerFormat
from rayfleet.specs.service import ServiceSpec
from rayfleet.storage.shapes import checked
from rayfleet.storage.versions import Format

T = TypeVar("T")

StoredSpec = Annotated[ServiceSpec, PlainValidator(ServiceSpec.from_store)]


class Unreadable(InvalidInput):
    """A stored record is damaged, or has a newer format. The message names it, and says which."""


class Reader(Generic[T]):
    """Makes a dataclass from a stored record, ignoring the keys that a later release has added."""

    def __init__(self, format: Format, shape: type[T]) -> None:
        self._format = format
        self._shape = shape

    def load(self, stored: object, where: str) -> T:
        """Load a record, or raise Unreadable. `where` follows the format's name in the message."""
        try:
            return checked(self._shape, self._format.upgrade(stored, where))
        except NewerFormat as error:
            raise Unreadable(str(error)) from None
        except ValueError as error:
            raise self.damaged(where, str(error)) from None

    def load_json(self, text: str, where: str) -> T:
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError):
            raise self.damaged(where, "it is not JSON") from None
        return self.load(stored, where)

    def damaged(self, where: str, cause: str) -> Unreadable:
        return Unreadable(f"The {self._format.name} {where} cannot be read ({cause}).")
