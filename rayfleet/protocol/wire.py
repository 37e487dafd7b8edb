"""What both ends of the HTTP API agree on: its limits, its errors and its own views."""

from typing import Any, Literal

from typing_extensions import TypedDict

from rayfleet import errors
from rayfleet.protocol.views import ENDED_STATES, ActionView, PartView
from rayfleet.specs.units import MIB

MOST_BODY_BYTES = 16 * MIB
MOST_NESTING = 32
MOST_BATCH = 10_000
MOST_CODE_BYTES = 512 * MIB  # compressed
MOST_SECRET_BYTES = 64 * 1024
MOST_PAGE = 1000
LONGEST_POLL = 60.0
# With the value `id`, an action's id means that action, even if the caller has one of that name.
PREFER_HEADER = "rayfleet-prefer"

Role = Literal["admin", "submit", "read-only"]
NodeOperation = Literal["stop", "restart", "drain", "delete"]


class Forbidden(errors.Unauthorized):
    """The token is valid, but its role or user may not do this."""


# An error has the status of the first class that it belongs to.
_STATUSES: dict[type[errors.FleetError], int] = {
    errors.StoreError: 507,
    errors.Conflict: 409,
    errors.ActionTooLarge: 400,
    errors.InvalidInput: 400,
    Forbidden: 403,
    errors.Unauthorized: 401,
    errors.NotFound: 404,
    errors.NoRoom: 413,
    errors.LimitExceeded: 413,
    errors.Unavailable: 503,
    errors.FleetError: 409,
}


class ProblemView(TypedDict):
    path: list[str | int]
    message: str


class ErrorView(TypedDict):
    error: str
    message: str
    problems: list[ProblemView]  # by field, where the request's fields are at fault


class ClusterView(TypedDict):
    name: str
    cloud: str
    version: str
    protocol: int | None  # the one that its scheduler speaks; a head of the first release does not say
    user: str | None  # the caller
    role: Role


class SecretView(TypedDict):
    name: str
    updated_at: float


class TokenView(TypedDict):
    id: str
    user: str
    role: Role
    created_at: float
    expires_at: float | None


class NewTokenView(TokenView):
    token: str  # shown once; only its hash is kept


def has_reached(view: ActionView, until: str) -> bool:
    """Say whether a wait is over. An attempt that is being ended has a code, and counts as not running.

    A wait for an action's end is one for the end of its parts too.
    """
    if view["state"] in ENDED_STATES:
        return until == "running" or all(part["state"] in ENDED_STATES for part in view["parts"])
    is_open = view["reason_code"] is None or view["kept_until"] is not None
    return until == "running" and view["state"] == "running" and is_open


def kept_failure_of(view: ActionView) -> ActionView | PartView | None:
    """Find the action itself, or else one of its ranks, if that has failed and is kept open."""
    return view if view["kept_until"] else next((part for part in view["parts"] if part["kept_until"]), None)


def culprit_of(view: ActionView) -> PartView | None:
    """Find the rank or the worker whose failure has made an action fail."""
    if view["reason_code"] not in ("group_member_failed", "workers_failed"):
        return None
    return next((part for part in view["parts"] if part["id"] in (view["reason"] or "")), None)


def describe_error(error: errors.FleetError) -> tuple[int, ErrorView]:
    kind, status = next(entry for entry in _STATUSES.items() if isinstance(error, entry[0]))
    problems = [ProblemView(path=list(path), message=text) for path, text in getattr(error, "problems", ())]
    return status, ErrorView(error=kind.__name__, message=str(error), problems=problems)


def rebuild_error(view: dict[str, Any]) -> errors.FleetError:
    if view.get("problems"):
        from rayfleet.specs.fields import InvalidFields  # loads pydantic

        return InvalidFields([(tuple(problem["path"]), problem["message"]) for problem in view["problems"]])
    kind = next((kind for kind in _STATUSES if kind.__name__ == view["error"]), errors.FleetError)
    return kind(view["message"])
