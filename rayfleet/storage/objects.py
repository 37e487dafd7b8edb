"""Objects by name, in a folder or in a bucket. Every call blocks, and may be made from several threads."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Protocol


class Listed(NamedTuple):
    name: str
    size: int
    version: str  # changes with the content
    modified_at: float


class Objects(Protocol):
    """Calls raise NotFound for an absent object, Unavailable if another try may help, and else FleetError."""

    def read(self, name: str, offset: int = 0, size: int | None = None) -> bytes: ...

    def write(self, name: str, data: bytes | Path) -> None:
        """Store bytes, or a file of any size. It appears whole or not at all, and outlasts a power cut."""

    def create(self, name: str, data: bytes) -> None:
        """Store bytes under a name that must be new. Raises Conflict if it is taken."""

    def size(self, name: str) -> int | None:
        """Give an object's size, or None if it is absent."""

    def listing(self, prefix: str) -> Iterator[Listed]:
        """List the objects in a folder, at any depth."""

    def delete(self, names: Iterable[str]) -> None:
        """Remove objects. One that is absent is passed over."""

    def sign(self, method: Literal["GET", "PUT"], names: list[str], seconds: float) -> list[str] | None:
        """Give a URL for each object that needs no credentials, or None if this place cannot."""
