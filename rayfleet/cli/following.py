"""Waits for actions and passes their logs on, and says what delays them."""

import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rayfleet import Action, Fleet, FleetError, Result
from rayfleet.cli.output import say
from rayfleet.cli.progress import Progress
from rayfleet.cli.wording import standing
from rayfleet.protocol.views import ActionView

# The escapes that set a terminal's title or clipboard. Colours and progress bars stay.
_TERMINAL_COMMAND = re.compile(rb"\x1b(?=[\]PX^_]|\x1b|[\x00-\x1f\x7f])")


def await_actions(
    fleet: Fleet, ids: Sequence[str], timeout: float | None = None, until: str = "ended"
) -> list[ActionView]:
    """Wait for the actions, and show how the wait is going."""
    with Progress() as progress:

        def show(seen: list[Result]) -> None:
            progress.update(standing([result.view for result in seen]))

        actions = [Action(fleet._session, id) for id in ids]
        results = fleet.wait(actions, timeout, until=until, progress=show)
    return [result.view for result in results]


def print_log(chunks: Iterable[bytes]) -> None:
    """Write a log to stdout. A pipe gets every byte as it was written."""
    for chunk in _for_a_terminal(chunks) if sys.stdout.isatty() else chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


def _for_a_terminal(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Disarm the escapes that command a terminal, even one that is split between two chunks."""
    begun = b""
    for chunk in chunks:
        safe = _TERMINAL_COMMAND.sub(b"^[", begun + chunk)
        begun = b"\x1b" if safe.endswith(b"\x1b") else b""
        yield safe.removesuffix(begun)


@contextmanager
def noting_requeues(action: Action) -> Iterator[None]:
    """Say why the action waits for another attempt, during which its log is silent."""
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
