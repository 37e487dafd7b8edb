"""A session's channel: a shell or a command, with or without a terminal, or else a copy of files."""

import asyncio
import signal
from contextlib import suppress
from typing import cast

import asyncssh
from asyncssh.channel import SSHChannel
from asyncssh.stream import SSHServerStreamSession

from rayfleet.errors import FleetError
from rayfleet.protocol.terminals import DEFAULT_TERM, MOST_CELLS, Size, Terminal
from rayfleet_actors.agent.ssh import scp, sftp
from rayfleet_actors.agent.ssh.calls import SystemCalls
from rayfleet_actors.agent.ssh.channels import (
    CLIENT_HAS_GONE,
    Reader,
    Writer,
    both_ways,
    pieces_from,
    send,
)
from rayfleet_actors.agent.ssh.files import Files
from rayfleet_actors.agent.ssh.inside import Inside, Program
from rayfleet_actors.agent.ssh.shell import process_id, start_shell
from rayfleet_actors.waiting import cancel_all, first_of

_FAILED = 255  # as ssh itself exits when it cannot run a command
_MOST_WAITING_SIGNALS = 64


def _size(columns: int, rows: int) -> Size:
    """A client without a terminal of its own asks for no cells."""
    usual = Size()
    return Size(min(columns or usual.columns, MOST_CELLS), min(rows or usual.rows, MOST_CELLS))


def _is_passed_on(name: str, value: str) -> bool:
    """Clients send their locale unasked, and programs complain where an image lacks it."""
    is_locale = name == "LANG" or name.startswith("LC_")
    return name.isidentifier() and "\0" not in value and not is_locale


class Session(SSHServerStreamSession[bytes]):
    def __init__(self, inside: Inside) -> None:
        super().__init__(None)
        self._inside = inside
        self._resized = asyncio.Event()
        self._signals: asyncio.Queue[int] = asyncio.Queue(_MOST_WAITING_SIGNALS)

    def connection_made(self, chan: SSHChannel[bytes]) -> None:
        super().connection_made(chan)
        self._channel = cast("asyncssh.SSHServerChannel[bytes]", chan)

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return "\0" not in command

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        reader = asyncssh.SSHReader(self, self._channel)
        writer = asyncssh.SSHWriter(self, self._channel)
        errors = asyncssh.SSHWriter(self, self._channel, asyncssh.EXTENDED_DATA_STDERR)
        self._inside.spawn(self._serve(reader, writer, errors))

    # By default these three would queue behind input that the command may never read.

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._resized.set()

    def signal_received(self, signal_name: str) -> None:
        with suppress(KeyError, asyncio.QueueFull):
            self._signals.put_nowait(signal.Signals[f"SIG{signal_name}"])

    def break_received(self, msec: int) -> bool:
        return False

    async def _serve(self, reader: Reader, writer: Writer, errors: Writer) -> None:
        command = self._channel.get_command()
        try:
            if self._channel.get_subsystem():
                await first_of(self._serve_sftp(reader, writer), writer.wait_closed())
            elif command and (copy := scp.request_in(command)):
                await first_of(self._serve_scp(copy, reader, writer), writer.wait_closed())
            else:
                await self._serve_shell(command, reader, writer, errors)
        except (FleetError, OSError, asyncssh.Error) as error:
            with suppress(*CLIENT_HAS_GONE):
                errors.write(f"rayfleet: {error}\r\n".encode(errors="replace"))
        finally:
            self._channel.exit(_FAILED)  # unless it has given a status

    async def _serve_sftp(self, reader: Reader, writer: Writer) -> None:
        async with await SystemCalls.start(self._inside) as calls:
            await sftp.serve(self._channel, Files(calls), reader, writer)

    async def _serve_scp(self, request: scp.Request, reader: Reader, writer: Writer) -> None:
        self._channel.exit(await scp.serve(request, self._inside, reader, writer))

    async def _serve_shell(self, command: str | None, reader: Reader, writer: Writer, errors: Writer) -> None:
        terminal = self._terminal()
        sent = self._channel.get_environment().items()
        env = {name: value for name, value in sent if _is_passed_on(name, value)}
        async with await start_shell(self._inside, command, terminal, env) as shell:
            pid = await process_id(shell)
            steering = [asyncio.create_task(self._resize(shell)), asyncio.create_task(self._signal(pid))]
            try:
                inward = self._pass_input(reader, shell, has_terminal=terminal is not None)
                await both_ways(writer, inward, self._pass_output(shell, writer, errors))
            finally:
                await cancel_all(steering)

    def _terminal(self) -> Terminal | None:
        term = self._channel.get_terminal_type()
        if term is None:
            return None
        is_usable = term and term.isprintable()
        return Terminal(_size(*self._channel.get_terminal_size()[:2]), term if is_usable else DEFAULT_TERM)

    async def _pass_input(self, reader: Reader, shell: Program, has_terminal: bool) -> None:
        async for data in pieces_from(reader):
            await shell.write(data)
        if not has_terminal:  # as with sshd, a terminal's input has no end
            await shell.write(b"")

    async def _pass_output(self, shell: Program, writer: Writer, errors: Writer) -> None:
        while not (piece := await shell.read()).closed:
            await send(writer, piece.out)
            await send(errors, piece.err)
        writer.write_eof()
        self._channel.exit(_FAILED if piece.exit_code is None else piece.exit_code)

    async def _resize(self, shell: Program) -> None:
        while await self._resized.wait():
            self._resized.clear()
            await shell.resize(_size(*self._channel.get_terminal_size()[:2]))

    async def _signal(self, pid: int | None) -> None:
        """Pass signals on to the command's process group, as sshd does."""
        while pid and pid > 1:
            number = await self._signals.get()
            with suppress(FleetError, OSError):  # it has ended
                async with await SystemCalls.start(self._inside) as calls:
                    await calls.call("kill", -pid, number)
