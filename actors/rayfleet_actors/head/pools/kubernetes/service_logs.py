"""Reads the logs of a service's pods side by side, each on from its own cursor."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from rayfleet.errors import InvalidInput
from rayfleet.protocol.service_views import ServiceLogView
from rayfleet_actors.head.pools.kubernetes import causes
from rayfleet_actors.head.pools.kubernetes.api import Api, Object, Refused
from rayfleet_actors.head.pools.kubernetes.logs import Cursor, read_lines

_MOST_DIGITS = 19


async def read_logs(
    api: Api, pods: Sequence[Object], cursors: Mapping[str, str], tail: int | None, secrets: Sequence[str]
) -> list[ServiceLogView]:
    by_name = {pod["metadata"]["name"]: pod for pod in pods}
    views = [ServiceLogView(replica=name, text="", cursor="") for name in cursors if name not in by_name]
    for name, pod in by_name.items():
        if not causes.container_status(pod):
            continue
        before = cursors.get(name)
        with suppress(Refused):  # it has not started, or has just gone
            text, cursor = await read_lines(
                api, name, _parse_cursor(before), None if before else tail, secrets
            )
            if text:
                after = f"{cursor.nanoseconds}:{cursor.length}"
                views.append(ServiceLogView(replica=name, text=text.decode(errors="replace"), cursor=after))
    return views


def _parse_cursor(text: str | None) -> Cursor:
    nanoseconds, _, length = (text or "0:0").partition(":")
    if not all(part.isdecimal() and len(part) <= _MOST_DIGITS for part in (nanoseconds, length)):
        raise InvalidInput("That is not a cursor of this service's log; leave it out to start afresh.")
    return Cursor(int(nanoseconds), int(length))
