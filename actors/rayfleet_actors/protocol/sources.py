"""What a node and the head say to each other about an input, or code, that lies in a bucket."""

from dataclasses import dataclass, field
from typing import NamedTuple


class RemoteFile(NamedTuple):
    name: str  # relative to the source; empty if the source is this one object
    size: int
    version: str
    modified_at: float


@dataclass(frozen=True)
class SourcePage:
    files: list[RemoteFile] = field(default_factory=list)
    cursor: str | None = None  # asks for the next page, if there is one
