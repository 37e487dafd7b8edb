"""The far ends of the local terminal: a command beside an action, and an action's own terminal."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from rayfleet.client import local_terminal
from rayfleet.client.conversation import LEAVING_KEYS, Conversation
from rayfleet.client.older_heads import WITH_TERMINALS, require_newer_head
from rayfleet.client.session import LONG_PATIENCE, Deadline, Reply, Session
from rayfleet.client.streams import Stream
from rayfleet.errors import Conflict, NotFound, Unavailable
from rayfleet.protocol.terminals import USERS_SHELL, Size
from rayfleet.protocol.views import ENDED_STATES, ActionView
from rayfleet.specs.units import format_bytes

T = TypeVar("T")
_HUNG_UP = 129  # as a shell gives the end by SIGHUP
_BEGINNING = "0-0"
_POLL = 10.0  # short, since a connection that has died in silence shows only when a poll is overdue
_PAUSE = 0.25
_REMARK_AFTER = 3.0


def exec_on_terminal(session: Session, action_path: str, command: object) -> int:
    local_terminal.require_terminal("A command with -it or tty", "Leave that out to pass input through.")
    require_newer_head(session, "terminals", WITH_TERMINALS)
    terminal = local_terminal.describe()
    target = {
        "command": command or USERS_SHELL,
        "terminal": {**terminal.size._asdict(), "term": terminal.term},
    }
    stream = Stream(session, action_path, target)
    far = _Beside(stream)
    try:
        has_ended = Conversation(far).run()
    except (NotFound, Unavailable) as error:
        raise Unavailable(
            f"The connection to the command was lost, and it is hung up. {error} "
            "Only a terminal from `rayfleet shell` or `run -it` outlives that."
        ) from None
    finally:
        if far.exit_code is None:
            stream.close()
    return far.exit_code if has_ended and far.exit_code is not None else _HUNG_UP


class _Beside:
    """Implements `FarTerminal`. If a request fails, it is not known what has arrived, so all ends."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.exit_code: int | None = None

    def receive(self, conversation: Conversation) -> None:
        self.exit_code = self._stream.receive(conversation.show, conversation.show)

    def type(self, keys: bytes, conversation: Conversation) -> None:
        with suppress(NotFound):  # it has just ended
            self._stream.write(keys)

    def resize(self, size: Size, conversation: Conversation) -> None:
        with suppress(NotFound):  # as above
            self._stream.resize(size)


def check_attachable(view: ActionView) -> None:
    id = view["id"]
    if view["state"] in ENDED_STATES:
        raise Conflict(
            f"Action {id} has ended as {view['state']} ({view['reason']}). See: rayfleet logs {id}"
        )
    if view["kept_until"]:
        raise Conflict(f"Action {id} {view['reason']}.")
    if not view["spec"].get("tty"):
        raise Conflict(
            f"Action {id} has no terminal, as it was submitted without tty. "
            f"For a shell beside it, run: rayfleet exec -it {id}"
        )


def attach(session: Session, action_path: str, attempt: int, *, from_its_start: bool) -> bool:
    """Use an attempt's terminal until its command ends, which gives True, or until the user detaches."""
    return Conversation(_Own(session, action_path, attempt, from_its_start)).run()


class _Left(Exception):
    """The conversation was over before the cluster answered again."""


class _Own:
    """Implements `FarTerminal`. Every request may be repeated, so it outlasts any outage."""

    def __init__(self, session: Session, action_path: str, attempt: int, from_its_start: bool) -> None:
        self._session = session
        self._path = f"{action_path}/terminal"
        self._attempt = attempt
        self._cursor = _BEGINNING if from_its_start else None
        self._typist = os.urandom(12).hex()
        self._typed = 0

    def receive(self, conversation: Conversation) -> None:
        while not conversation.is_over.is_set():
            reply = self._insist(self._read, conversation, remarks=True)
            skipped = int(reply.headers["rayfleet-skipped"])
            if skipped:
                conversation.remark(f"{format_bytes(skipped)} of output are left out; see its log")
            conversation.show(reply.body)
            if "rayfleet-closed" in reply.headers:
                return
            if skipped or self._cursor is None:
                conversation.redraw()
            self._cursor = reply.headers["rayfleet-cursor"] or None

    def _read(self, is_repeated: bool) -> Reply:
        query = self._query(cursor=self._cursor, wait=0 if is_repeated else _POLL)
        return self._session.send("GET", self._path, query=query, **_once())

    def type(self, keys: bytes, conversation: Conversation) -> None:
        while keys and not conversation.is_over.is_set():
            offset = self._insist(partial(self._write, keys), conversation)
            keys = keys[offset - self._typed :]
            self._typed = offset

    def _write(self, keys: bytes, is_repeated: bool) -> int:
        query = self._query(typist=self._typist, offset=self._typed)
        return int(
            json.loads(self._session.send("POST", self._path, keys, query=query, **_once()).body)["offset"]
        )

    def resize(self, size: Size, conversation: Conversation) -> None:
        def send(is_repeated: bool) -> None:
            self._session.json("PUT", f"{self._path}/size", size._asdict(), query=self._query(), **_once())

        self._insist(send, conversation)

    def _query(self, **more: object) -> dict[str, object]:
        return {"attempt": self._attempt, **more}

    def _insist(self, request: Callable[[bool], T], conversation: Conversation, remarks: bool = False) -> T:
        """Repeat a request through an outage. It is told whether it is being repeated."""
        try:
            return request(False)
        except Unavailable:
            lost_at = time.monotonic()
        has_remarked = False
        while not conversation.is_over.wait(_PAUSE):
            try:
                answer = request(True)
            except Unavailable:
                lost_for = time.monotonic() - lost_at
                if lost_for > LONG_PATIENCE:
                    raise
                if remarks and lost_for > _REMARK_AFTER and not has_remarked:
                    conversation.remark(
                        f"no answer; it runs on, and this reconnects. {LEAVING_KEYS} detaches"
                    )
                    has_remarked = True
                continue
            if has_remarked:
                conversation.remark("connected again")
                conversation.redraw()
            return answer
        raise _Left


def _once() -> dict[str, Any]:
    """Give the options for one try, which is soon taken for unanswered."""
    return {"patience": 0, "deadline": Deadline(0)}
