"""Ends `ray up` or `ray down` with one plain message.

Ray turns an exception into a mere warning in some of its steps, and into a traceback in the others.
"""

import contextlib
import sys
from collections.abc import Iterator

from rayfleet.errors import FleetError, InvalidInput


def exit_for(error: FleetError) -> SystemExit:
    """Print the error, and return the exit to raise."""
    print(f"Error: {error}", file=sys.stderr)
    return SystemExit(2 if isinstance(error, InvalidInput) else 1)


@contextlib.contextmanager
def exiting_on_error() -> Iterator[None]:
    try:
        yield
    except FleetError as error:
        raise exit_for(error) from None
