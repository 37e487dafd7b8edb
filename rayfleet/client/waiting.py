"""Waits for actions, by long polls."""

from collections.abc import Callable, Iterable

from rayfleet.client.older_heads import complete_action
from rayfleet.client.session import POLL, Deadline, Session
from rayfleet.errors import WaitTimeout
from rayfleet.protocol.views import ENDED_STATES, ActionView
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.units import format_seconds


def wait_for(
    session: Session,
    names: Iterable[str],
    timeout: object,
    until: str,
    progress: Callable[[list[ActionView]], object] | None,
) -> list[ActionView]:
    """Wait until all the actions have come as far as `until`, and give their views in the order asked."""
    deadline = Deadline(timeout)
    reached = (*ENDED_STATES, "running") if until == "running" else ENDED_STATES
    names = list(names)
    views: dict[str, ActionView] = {}
    waiting = list(dict.fromkeys(names))
    while waiting:
        pace = POLL if progress is None else _reporting_pace(len(waiting))
        ids = [_id_of(name, views) for name in waiting]
        views.update(zip(waiting, _poll(session, ids, until, deadline, pace), strict=True))
        waiting = [name for name in waiting if views[name]["state"] not in reached]
        if progress:
            progress(list(views.values()))
        if waiting and not deadline.left():
            raise WaitTimeout(_still_waiting(views[waiting[0]], len(waiting) - 1, deadline))
    return [views[name] for name in names]


def _reporting_pace(actions: int) -> float:
    """Give the seconds between reports. Each has a view of every action, so many are reported less often."""
    return min(POLL, 0.5 + actions / 200)


def _id_of(name: str, views: dict[str, ActionView]) -> str:
    """Use an action's id as soon as it is known, since its name may come to mean a newer action."""
    return views[name]["id"] if name in views else name


def _poll(session: Session, ids: list[str], until: str, deadline: Deadline, pace: float) -> list[ActionView]:
    """Fetch the actions' views in batches. Only the first batch waits, for `pace` seconds at most."""
    views: list[ActionView] = []
    for start in range(0, len(ids), MOST_BATCH):
        body = {"ids": ids[start : start + MOST_BATCH], "until": until}
        query = {"wait": 0 if start else deadline.left(pace)}
        views += map(complete_action, session.poll("POST", "/v1/wait", body, deadline, query=query))
    return views


def _still_waiting(view: ActionView, others: int, deadline: Deadline) -> str:
    reason = f" ({view['reason'].rstrip('.')})" if view["reason"] else ""
    more = f", and {others} more have not ended" if others else ""
    took = format_seconds(deadline.seconds)
    return f"After {took}, action {view['id']} is still {view['state']}{reason}{more}. Nothing was stopped."
