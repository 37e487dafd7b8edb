"""The errors that users meet. Each message names the cause and the fix."""

import importlib
from types import ModuleType


class FleetError(Exception):
    """The base of every error that rayfleet raises."""


class InvalidInput(FleetError, ValueError):
    """An action, a file or an argument is wrong; nothing was changed."""


class ActionTooLarge(InvalidInput):
    """The action fits on no node type, even an empty one."""


class NotFound(FleetError):
    """No such action, node, service or secret."""


class Conflict(FleetError):
    """The request contradicts the present state, such as an id reused for another spec."""


class LimitExceeded(FleetError):
    """A stated limit on size or number was passed."""


class NoRoom(LimitExceeded):
    """The fleet's storage cannot take these bytes until something is removed."""


class Unauthorized(FleetError):
    """The token is missing, unknown or not allowed to do this."""


class Unavailable(FleetError):
    """The cluster cannot answer now."""


class StoreError(Unavailable):
    """The scheduler's store cannot be read or written; the request was not accepted."""


class NewerFormat(InvalidInput):
    """Something was stored by a later release, in a format that this one does not know."""

    def __init__(self, what: str, found: int, known: int) -> None:
        super().__init__(
            f"{what} has format {found}, and this rayfleet reads up to {known}. "
            "Install the newer rayfleet that wrote it."
        )
        self._arguments = (what, found, known)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments


class WaitTimeout(FleetError, TimeoutError):
    """What was waited for did not happen in time. It goes on regardless."""


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"This needs rayfleet's {extra!r} extra, as {error.name} is not installed. "
            f"In a checkout of rayfleet, run: pip install '.[{extra}]'"
        ) from error
