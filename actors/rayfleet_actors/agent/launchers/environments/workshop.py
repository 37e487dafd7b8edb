"""Runs uv and a Python where an environment is built: on the node, or in a container."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.launcher import Stream

Run = Callable[[list[str], dict[str, str], str], Awaitable[Stream]]  # a command, its variables, its folder

_KEPT_BYTES = 16 * 2**10  # of a command's errors
_FIRST_LINES = 6
_LAST_LINES = 8


class StepFailed(LaunchFailed):
    """A command of the build has failed. The message is the telling part of what it printed."""


@dataclass(frozen=True)
class Workshop:
    run: Run
    env: dict[str, str] = field(repr=False)
    python: Sequence[str] = ()  # the words that start it
    uv_program: Sequence[str] = ()

    async def uv(
        self, *words: str, env: Mapping[str, str] | None = None, folder: str = "/", given: str = ""
    ) -> str:
        command = [*self.uv_program, *words, "--color=never", "--no-progress"]
        return await self.output(command, self.env | dict(env or {}), folder, given)

    async def ask(self, step: str, **keywords: object) -> Any:
        """Have the Python carry out a step of `inside`."""
        command = [*self.python, "-c", _source_of_inside(), step]
        printed = await self.output(command, self.env, "/", json.dumps(keywords))
        try:
            return json.loads(printed.strip().rpartition("\n")[2])
        except ValueError:
            raise StepFailed(f"{self.python[0]} is not a Python") from None

    async def output(self, command: list[str], env: dict[str, str], folder: str, given: str = "") -> str:
        stream = await self.run(command, env, folder)
        printed = bytearray()
        errors = b""
        try:
            if given:
                await stream.write(given.encode())
            await stream.write(b"")
            while not (piece := await stream.read()).closed:
                printed += piece.out
                errors = (errors + piece.err)[-_KEPT_BYTES:]
        finally:
            await stream.close()
        if piece.exit_code != 0:
            said = _gist((errors or printed).decode(errors="replace"))
            raise StepFailed(said or f"{command[0]} ended with code {piece.exit_code}")
        return printed.decode(errors="replace")


def uv_of_the_node() -> str:
    import uv

    try:
        return uv.find_uv_bin()
    except FileNotFoundError:
        raise LaunchFailed("the node's rayfleet has lost its uv; run `rayfleet up` again") from None


def _gist(text: str) -> str:
    """Keep uv's error with its causes, and the end of a failed compiler's output."""
    lines = [line for each in text.splitlines() if (line := each.strip())]
    start = next((index for index, line in enumerate(lines) if re.match("error:|\u00d7", line)), 0)
    told = lines[start:]
    if len(told) > _FIRST_LINES + _LAST_LINES:
        told = [*told[:_FIRST_LINES], "…", *told[-_LAST_LINES:]]
    return " ".join(told).removeprefix("error: ")


@cache
def _source_of_inside() -> str:
    return Path(__file__).with_name("inside.py").read_text(encoding="utf-8")
