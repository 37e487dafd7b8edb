"""Runs a command that moves any number of bytes, with a limit on silence instead of a deadline."""

import os
import selectors
import signal
import subprocess
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from rayfleet.formats.text import decode
from rayfleet_provider.errors import CloudError, Unreachable

_SSH_FAILED = 255
_READ_BYTES = 2**20
_CAUSE_BYTES = 600


class Command(NamedTuple):
    arguments: list[str]
    where: str  # the machine, as messages name it
    options: dict[str, Any]  # for `subprocess`


def failure(where: str, exit_code: int, stderr: bytes) -> CloudError:
    cause = decode(stderr).strip()[-_CAUSE_BYTES:] or f"exit code {exit_code}"
    kind = Unreachable if exit_code == _SSH_FAILED else CloudError
    return kind(f"{where}: {cause}")


def not_installed(where: str, program: str) -> CloudError:
    return CloudError(f"Cannot reach {where}: {program} is not installed; install it")


def stream(command: Command, silence: float, feed: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Yield a command's output while `feed` goes to its input. Closing the generator ends the command."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(
            command.arguments, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, **command.options
        )
    except FileNotFoundError:
        raise not_installed(command.where, command.arguments[0]) from None
    with process:
        stderr = bytearray()
        try:
            yield from _exchange(process, silence, iter(feed), stderr)
            process.wait(silence)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{command.where} was silent for {silence:g} s") from None
        finally:
            _end(process, has_group=bool(command.options.get("start_new_session")))
    if process.returncode:
        raise failure(command.where, process.returncode, bytes(stderr))


def _exchange(
    process: "subprocess.Popen[bytes]", silence: float, feed: Iterator[bytes], stderr: bytearray
) -> Iterator[bytes]:
    assert process.stdin and process.stdout and process.stderr
    os.set_blocking(process.stdin.fileno(), False)
    unsent: memoryview | None = memoryview(b"")
    with selectors.DefaultSelector() as pipes:
        pipes.register(process.stdin, selectors.EVENT_WRITE)
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map():
            ready = pipes.select(silence)
            if not ready:
                raise subprocess.TimeoutExpired(process.args, silence)
            for key, _ in ready:
                if key.fileobj is process.stdin:
                    unsent = _send(process.stdin, unsent or memoryview(next(feed, b"")))
                    if unsent is None:
                        pipes.unregister(process.stdin)
                        process.stdin.close()
                elif not (data := os.read(key.fd, _READ_BYTES)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is process.stdout:
                    yield data
                else:
                    stderr[:] = (stderr + data)[-4 * _CAUSE_BYTES :]


def _send(pipe: IO[bytes], data: memoryview) -> memoryview | None:
    """Write what the pipe takes, and return the rest. None means that no more is to be written."""
    if not data:
        return None
    try:
        return data[os.write(pipe.fileno(), data) :]
    except BlockingIOError:
        return data
    except BrokenPipeError:  # its exit code says why
        return None


def _end(process: "subprocess.Popen[bytes]", has_group: bool) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            (os.killpg if has_group else os.kill)(process.pid, signal.SIGKILL)
