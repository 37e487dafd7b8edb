"""Inputs that are given by URL: looks them up before they are accepted, and opens their buckets to nodes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from rayfleet.errors import FleetError, NotFound, StoreError, Unavailable
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.data import ACTION_INPUT, REMOTE_INPUT
from rayfleet.specs.fields import FieldPath, InvalidFields
from rayfleet.specs.kinds import apply_kind
from rayfleet.storage.keys import own_variables
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.protocol.sources import RemoteFile, SourcePage

if TYPE_CHECKING:
    from rayfleet_actors.head.artifacts.source_reader import SourceReader

LOOK_UP_SECONDS = 15.0  # for a whole submission; what is not known by then is accepted
_MOST_SIZES = 20_000
_MOST_PROBLEMS = 10
_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class _Wanted(NamedTuple):
    url: str
    keys: tuple[tuple[str, str], ...]


class _Use(NamedTuple):
    at: FieldPath
    must_exist: bool


class Sources:
    def __init__(
        self,
        config: FleetConfig,
        secret_values: Callable[[Iterable[str]], dict[str, str]],
        action_view: Callable[[str], Any],
    ) -> None:
        self._config = config
        self._secret_values = secret_values
        self._action_view = action_view
        self._sizes: dict[str, int] = {}
        # Apart, so that a submission full of slow URLs holds up no node. Neither has a thread until used.
        self._for_users = ThreadPoolExecutor(16, "look-up")
        self._for_nodes = ThreadPoolExecutor(8, "source")

    def close(self) -> None:
        for threads in (self._for_users, self._for_nodes):
            threads.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _reader(self) -> "SourceReader":
        # Imported late, as it loads obstore and an HTTP client.
        from rayfleet_actors.head.artifacts.source_reader import SourceReader

        return SourceReader(self._config.settings.storage, self._config.cluster)

    def size_of(self, url: str) -> int:
        """Give a source's bytes as last counted, or 0."""
        return self._sizes.get(url, 0)

    # Before an action is accepted.

    async def check(self, specs: Sequence[object]) -> None:
        """Refuse a batch if one of its URL inputs is missing or forbidden. Other mistakes are passed over."""
        uses: dict[_Wanted, list[_Use]] = {}
        for index, data in enumerate(specs):
            if _has_url_input(data) and not self._was_accepted(data):
                self._note_uses(data, (index,) if len(specs) > 1 else (), uses)
                await asyncio.sleep(0)
        await self._look_up_all(uses)

    async def check_restart(self, action: str, changes: Mapping[str, Any]) -> None:
        data = {**self._action_view(action)["spec"], **changes}
        uses: dict[_Wanted, list[_Use]] = {}
        if _has_url_input(data):
            self._note_uses(data, (), uses)
        await self._look_up_all(uses)

    def _was_accepted(self, data: Any) -> bool:
        """Say whether a submission is a repeat, which must get the same answer though its data be gone."""
        with suppress(FleetError):
            return isinstance(data.get("id"), str) and self._action_view(data["id"])["id"] == data["id"]
        return False

    def _note_uses(self, data: object, at: FieldPath, uses: dict[_Wanted, list[_Use]]) -> None:
        try:
            spec = apply_kind(ActionSpec.parse(data), self._config.settings.kinds)
            values = self._secret_values(spec.secrets.values())
        except FleetError:
            return  # the scheduler refuses it, with the right words
        env = spec.env | {variable: values[name] for variable, name in spec.secrets.items()}
        waits = bool(spec.after) or any(map(ACTION_INPUT.fullmatch, spec.inputs.values()))
        for name, url in spec.inputs.items():
            if REMOTE_INPUT.fullmatch(url):
                wanted = _Wanted(url, tuple(own_variables(url, env).items()))
                uses.setdefault(wanted, []).append(_Use((*at, "inputs", name), must_exist=not waits))

    async def _look_up_all(self, uses: dict[_Wanted, list[_Use]]) -> None:
        if not uses:
            return
        # Counting stops sooner, so that a very large source still gives the size of its first part.
        count_until = time.monotonic() + LOOK_UP_SECONDS / 2
        loop = asyncio.get_running_loop()
        futures = {
            wanted: loop.run_in_executor(self._for_users, self._look_up, wanted, count_until)
            for wanted in uses
        }
        try:
            await asyncio.wait(futures.values(), timeout=LOOK_UP_SECONDS)
        finally:
            for future in futures.values():
                future.cancel()
        problems = []
        for wanted, future in futures.items():
            found = None if future.cancelled() else future.result()
            if isinstance(found, int):
                self._remember(wanted.url, found)
            elif found:
                problems += [(use.at, found) for use in uses[wanted] if use.must_exist][:1]
        if problems:
            raise InvalidFields(problems[:_MOST_PROBLEMS])

    def _look_up(self, wanted: _Wanted, count_until: float) -> int | str | None:
        """Give a source's size, or why it is refused, or None if that cannot be known now."""
        try:
            return self._reader.measure(wanted.url, dict(wanted.keys), count_until)
        except Unavailable as error:
            logger.warning("An input is accepted unseen: %s", error)
            return None
        except NotFound as error:
            return f"{str(error).rstrip('.')}; correct it, or add `after` if an earlier action makes it"
        except FleetError as error:
            return str(error)

    def _remember(self, url: str, size: int) -> None:
        self._sizes.pop(url, None)
        self._sizes[url] = size
        if len(self._sizes) > _MOST_SIZES:
            del self._sizes[next(iter(self._sizes))]

    # What nodes ask, as in `messages.Head`.

    async def list_source(self, url: str, keys: dict[str, str], cursor: str | None) -> SourcePage:
        return await self._in_thread(self._reader.page, url, keys, cursor)

    async def sign_source(self, url: str, keys: dict[str, str], names: list[str]) -> list[str] | None:
        return await self._in_thread(self._reader.sign, url, keys, names)

    async def read_source(
        self, url: str, keys: dict[str, str], file: RemoteFile, offset: int, size: int
    ) -> bytes:
        return await self._in_thread(self._reader.read, url, keys, file, offset, size)

    async def _in_thread(self, work: Callable[..., _T], *arguments: object) -> _T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._for_nodes, work, *arguments)
        except Unavailable as error:  # by its type a node tells this from a head that is away
            raise StoreError(str(error)) from None


def _has_url_input(data: object) -> bool:
    inputs = data.get("inputs") if isinstance(data, Mapping) else None
    return bool(inputs) and "://" in str(inputs)
