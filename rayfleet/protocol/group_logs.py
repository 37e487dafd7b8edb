"""The logs of all the members of a group, or of a Ray cluster, as one stream."""

from collections.abc import Iterable
from typing import Literal

from typing_extensions import TypedDict


class MemberLines(TypedDict):
    action: str
    role: str  # such as `rank 1`, `head` or `worker 3`
    lines: list[str]


class GroupLogView(TypedDict):
    members: list[MemberLines]  # those that have written more
    positions: dict[str, tuple[int, int]]  # to go on from: an attempt and an offset, by action
    next: Literal["more", "wait", "end"]


def prefixed(role: str, lines: Iterable[str]) -> bytes:
    return "".join(f"[{role}] {line}\n" for line in lines).encode()
