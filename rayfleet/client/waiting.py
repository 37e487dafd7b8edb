"""Waits for actions, by long polls."""

from collections.abc import Callable, Sequence

from rayfleet.client.older_heads import complete_action
from rayfleet.client.session import POLL, Deadline, Session
from rayfleet.errors import LimitExceeded, WaitTimeout
from rayfleet.protocol.views import ActionView
from rayfleet.protocol.wire import MOST_BATCH, has_reached
from rayfleet.specs.units import format_seconds


def wait_for(
    session: Session,
    ids: Sequence[str],
    deadline: Deadline,
    until: str,
    progress: Callable[[list[ActionView]], object] | None,
) -> list[ActionView]:
    """Wait until all the actions have come as far as `until`, and give their views in the order asked."""
    views: dict[str, ActionView] = {}
    waiting = list(dict.fromkeys(ids))
    while waiting:
        pace = POLL if progress is None else _reporting_pace(len(waiting))
        views.update(zip(waiting, _poll(session, waiting, until, deadline, pace), strict=True))
        waiting = [id for id in waiting if not has_reached(views[id], until)]
        if progress:
            progress(list(views.values()))
        if waiting and not deadline.left():
            raise WaitTimeout(_still_waiting(views[waiting[0]], len(waiting) - 1, deadline))
    return [views[id] for id in ids]


def ids_by_name(session: Session, names: Sequence[str], deadline: Deadline) -> dict[str, str]:
    """Find what each word means now, since a name may come to mean a newer action."""
    distinct = list(dict.fromkeys(names))
    views = _poll(session, distinct, "ended", deadline, pace=0, as_typed=True)
    return {name: view["id"] for name, view in zip(distinct, views, strict=True)}


def _reporting_pace(actions: int) -> float:
    """Give the seconds between reports. Each has a view of every action, so many are reported less often."""
    return min(POLL, 0.5 + actions / 200)


def _poll(
    session: Session, ids: list[str], until: str, deadline: Deadline, pace: float, as_typed: bool = False
) -> list[ActionView]:
    """Fetch the actions' views in batches. Only the first batch waits, for `pace` seconds at most."""
    views: list[ActionView] = []
    most = MOST_BATCH
    while batch := ids[len(views) : len(views) + most]:
        body = {"ids": batch, "until": until}
        query = {"wait": 0 if views else deadline.left(pace)}
        try:
            page = session.poll("POST", "/v1/wait", body, deadline, query=query, as_typed=as_typed)
        except LimitExceeded:  # they are too large for one reply
            most = len(batch) // 2
            if not most:
                raise
        else:
            views += map(complete_action, page)
    return views


def _still_waiting(view: ActionView, others: int, deadline: Deadline) -> str:
    reason = f" ({view['reason'].rstrip('.')})" if view["reason"] else ""
    more = f", and {others} more have not ended" if others else ""
    took = format_seconds(deadline.seconds)
    return f"After {took}, action {view['id']} is still {view['state']}{reason}{more}. Nothing was stopped."
