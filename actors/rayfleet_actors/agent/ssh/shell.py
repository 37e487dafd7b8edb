"""Hands a session's command to the attempt's shell."""

from collections.abc import Mapping

from rayfleet.protocol.shell_script import BECOME_SHELL
from rayfleet.protocol.terminals import Terminal
from rayfleet_actors.agent.ssh.inside import Inside, Program

_ANNOUNCED_SHELL = f"echo $$\n{BECOME_SHELL}"  # its first line of output is its id, for signals


async def start_shell(
    inside: Inside,
    command: str | None,
    terminal: Terminal | None = None,
    env: Mapping[str, str] | None = None,
) -> Program:
    """Without a command, the shell reads commands from its input."""
    words = ["/bin/sh", "-c", _ANNOUNCED_SHELL, "sh"]
    if command is not None:
        words += ["-c", command]
    if terminal is None:
        words = [inside.deputy, "session", *words]
    return await inside.start(words, terminal, env)


async def process_id(shell: Program) -> int | None:
    """Take the line with which a shell begins. There is none if it failed to start."""
    line = await shell.peek_line()
    if not line.strip().isdigit():
        return None
    return int(await shell.read_exactly(len(line)))
