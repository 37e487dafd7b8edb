"""The terminal of an attempt with `tty`. The supervisor holds it, so it outlives the agent."""

from base64 import b64decode, b64encode
from typing import Any

from rayfleet.protocol.terminals import DEFAULT_TERM, MOST_CELLS, SIZE_VARIABLES, Size
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.protocol.terminals import Shown
from rayfleet_actors.waiting import happened


def first_size(spec: ActionSpec) -> Size:
    given = [spec.env.get(name, "") for name in SIZE_VARIABLES]
    if all(text.isdecimal() and len(text) < 10 and 0 < int(text) <= MOST_CELLS for text in given):
        return Size(*map(int, given))
    return Size()


def on_a_terminal(env: dict[str, str]) -> dict[str, str]:
    """Give an attempt's variables without its first size, which programs would prefer to every later one."""
    return {"TERM": DEFAULT_TERM} | {name: value for name, value in env.items() if name not in SIZE_VARIABLES}


async def require_terminals(supervision: Supervision) -> None:
    """Fail a start under an older supervisor. That is no fault of the node, which can run all else."""
    await supervision.connect()
    if not supervision.can(protocol.READ_TERMINAL):
        raise LaunchFailed(
            "its node's supervisor is of an earlier rayfleet, and cannot hold a terminal. "
            "It is replaced once the actions that it runs have ended. "
            "Until then, choose another node or use `rayfleet exec -it`"
        )


class OwnTerminal:
    """Its methods give None while the supervisor does not have the attempt, as just after its end."""

    def __init__(self, supervision: Supervision, name: str) -> None:
        self._supervision = supervision
        self._name = name

    async def read(self, offset: int | None, wait: float) -> Shown | None:
        """Read from this offset, or else give a replay. It is None, too, if nothing comes in time."""
        watch = self._supervision.watch_of(self._name)
        if watch is None:
            return None
        more = watch.more
        shown = await self._read_now(offset)
        if shown and offset is not None and not shown.output:
            shown = await self._read_now(shown.offset) if await happened(more, wait) else None
        return shown

    async def _read_now(self, offset: int | None) -> Shown | None:
        answer = await self._ask(protocol.READ_TERMINAL, offset=offset)
        if answer is None:
            return None
        return Shown(b64decode(answer["output"]), answer["offset"], answer["log_offset"], answer["skipped"])

    async def write(self, typist: str, offset: int, keys: bytes) -> int | None:
        encoded = b64encode(keys).decode()
        answer = await self._ask(protocol.WRITE_TERMINAL, typist=typist, offset=offset, keys=encoded)
        return None if answer is None else int(answer["offset"])

    async def resize(self, size: Size) -> None:
        await self._ask(protocol.RESIZE_TERMINAL, **size._asdict())

    async def _ask(self, do: str, **order: Any) -> protocol.Message | None:
        return await self._supervision.ask(do, self._name, **order)
