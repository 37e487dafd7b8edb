"""What the scheduler makes of a failed attempt that its agent keeps open, by `keep_on_failure`.

The action stays `running`, as it holds its slice. Any interruption ends the keeping at once.
"""

import time
from collections.abc import Iterable

from rayfleet_actors.head.scheduler.actions.reasons import Reason, blame_member, reason_of
from rayfleet_actors.head.store.records import Action, Attempt, Kept
from rayfleet_actors.protocol.messages import AttemptStatus

_LATEST_TIME = 2**35  # that can be written as a date


def kept_by(status: AttemptStatus) -> Kept:
    assert status.kept_until is not None
    reason = reason_of(status)
    return Kept(until=status.kept_until, code=reason.code, reason=reason.sentence, exit_code=status.exit_code)


def describe_keeping(id: str, kept: Kept) -> str:
    until = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(kept["until"], _LATEST_TIME)))
    return (
        f"failed: {kept['reason'].rstrip('.')}. It is kept, and billed, until {until}: "
        f"get in with `rayfleet exec -it {id}`, or end it with `rayfleet stop {id}`"
    )


def standing_failure(attempt: Attempt) -> Kept | None:
    """Give the failure with which a kept attempt ends its action, whatever has ended the keeping.

    It does not stand against a restart: on request, or of its group, whose loss may have caused it.
    """
    is_restarted = attempt.intent == "restart" or attempt.reason_code == "group_restarted"
    return None if is_restarted else attempt.kept


def failure_among(ranks: Iterable[Action]) -> Reason | None:
    """Blame the first of these ranks whose failure is, or was, kept open."""
    for rank in ranks:
        if kept := rank.attempt and standing_failure(rank.attempt):
            return blame_member(rank, has_failed=True, cause=kept["reason"])
    return None
