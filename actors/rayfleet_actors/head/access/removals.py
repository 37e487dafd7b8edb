"""Removals that take effect at once, but are acknowledged only when no later head could undo them."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from rayfleet.errors import NotFound, Unavailable

_Removed = TypeVar("_Removed")


class Removals(Generic[_Removed]):
    def __init__(self, remove: Callable[[str], _Removed], done: str) -> None:
        self._remove = remove
        self._done = done
        self._unconfirmed: dict[str, _Removed] = {}  # so that repeating the request succeeds

    async def make(self, name: str, copied: Callable[[], Awaitable[None]]) -> _Removed:
        try:
            self._unconfirmed[name] = self._remove(name)
        except NotFound:
            if name not in self._unconfirmed:
                await confirm(copied, self._done)  # it may have gone by another name, or before a restart
                raise
        removed = self._unconfirmed[name]
        await confirm(copied, self._done)
        self._unconfirmed.pop(name, None)
        return removed


async def confirm(copied: Callable[[], Awaitable[None]], done: str) -> None:
    """Return once the copy has a removal. `done` says what was removed, as the start of a sentence."""
    try:
        await copied()
    except Unavailable as error:
        raise Unavailable(
            f"{done} on this head, but that is not yet safe: it would come back if the head were "
            f"lost now. Repeat this until it succeeds. {error}"
        ) from error
