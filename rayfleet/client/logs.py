"""Reads a log from a position, so that a broken connection loses and repeats nothing."""

from collections.abc import Iterator

from rayfleet.client.older_heads import WITH_TERMINALS, require_newer_head
from rayfleet.client.session import LONG_PATIENCE, PATIENCE, POLL, Session
from rayfleet.errors import InvalidInput
from rayfleet.protocol.group_logs import GroupLogView, prefixed


def read_log(
    session: Session, action_path: str, follow: bool, attempt: int | None, tail: int | None
) -> Iterator[bytes]:
    position: dict[str, object] = {"attempt": attempt, "tail": tail}
    unfinished_line = False
    while True:
        reply = session.send(
            "GET",
            f"{action_path}/logs",
            query={**position, "wait": POLL if follow else 0},
            patience=LONG_PATIENCE if follow else PATIENCE,
        )
        number = int(reply.headers["rayfleet-attempt"])
        skipped = int(reply.headers["rayfleet-skipped"])
        offset = int(reply.headers["rayfleet-next-offset"])
        if skipped:
            line_break = "\n" if unfinished_line else ""
            yield f"{line_break}[rayfleet: {skipped} bytes of this log were dropped]\n".encode()
            unfinished_line = False
        if reply.body:
            yield reply.body
            unfinished_line = not reply.body.endswith(b"\n")
        following = reply.headers["rayfleet-next"]
        if following == "attempt" and attempt is None:
            position = {"attempt": number + 1}
        elif following == "more" or (following == "wait" and follow):
            position = {"attempt": number, "offset": offset}
        else:
            return


def read_group_log(
    session: Session, action_path: str, follow: bool, attempt: int | None, tail: int | None
) -> Iterator[bytes]:
    """Yield the lines of all the members, each behind its member's role."""
    if attempt is not None:
        raise InvalidInput("Each member of a group counts its own attempts; ask for the group or an attempt.")
    require_newer_head(session, "the logs of a group", WITH_TERMINALS)
    reader: dict[str, object] = {"tail": tail}
    while True:
        view: GroupLogView = session.json(
            "POST",
            f"{action_path}/group-logs",
            reader | {"follow": follow},
            query={"wait": POLL if follow else 0},
            patience=LONG_PATIENCE if follow else PATIENCE,
        )
        for member in view["members"]:
            yield prefixed(member["role"], member["lines"])
        if view["next"] == "end" or (view["next"] == "wait" and not follow):
            return
        reader = {"positions": view["positions"]}
