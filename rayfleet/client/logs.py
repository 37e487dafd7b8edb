"""Reads a log from a position, so that a broken connection loses and repeats nothing."""

from collections.abc import Iterator

from rayfleet.client.session import LONG_PATIENCE, PATIENCE, POLL, Session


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
