"""Waiting for actions and passing their logs on, with word of what holds them up."""

import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rayfleet import Action, Fleet, FleetError
from rayfleet.cli.output import say
from rayfleet.cli.progress import Progress
from rayfleet.cli.wording import standing
from rayfleet.protocol.views import ActionView

# The escapes that set a terminal's title or clipboard. Colours and progress bars stay.
_TERMINAL_COMMAND = re.compile(rb"\x1b(?=[\]PX^_]|\x1b|[\x00-\x1f\x7f])")


def await_actions(
    fleet: Fleet, ids: Sequence[str], timeout: float | None = None, until: str = "ended"
) -> list[ActionView]:
    with Progress() as progress:
        results = fleet.wait(
            ids, timeout, until=until, progress=lambda seen: progress.update(standing([r.view for r in seen]))
        )
    return [result.view for result in results]


def print_log(chunks: Iterable[bytes]) -> None:
    """A pipe gets every byte as it was written."""
    for chunk in _for_a_terminal(chunks) if sys.stdout.isatty() else chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _for_a_terminal(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        safe = _TERMINAL_COMMAND.sub(b"^[", held + chunk)
        held = b"\x1b" if safe.endswith(b"\x1b") else b""
        yield safe.removesuffix(held)


@contextmanager
def noting_requeues(action: Action) -> Iterator[None]:
    """A log falls silent while its action waits for another attempt; this says why."""
    done = threading.Event()

    def note() -> None:
        said = None
        while not done.wait(2):
            with suppress(FleetError):
                view = action.view
                if view["state"] == "pending" and (view["attempt"], view["reason"]) != said:
                    said = view["attempt"], view["reason"]
                    say(f"Attempt {view['attempt']} of {standing([view])}")

    threading.Thread(target=note, daemon=True).start()
    try:
        yield
    finally:
        done.set()
