"""Every use of Ray's private modules in this package."""

from typing import Any

from ray._private import state
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from rayfleet.errors import InvalidInput


def available_resources() -> dict[str, dict[str, float]]:
    """By Ray's node id. A resource that is all taken is absent."""
    return dict(state.available_resources_per_node())


def process_of(actor: Any) -> tuple[str, int] | None:
    """Return Ray's id of the node on which an actor runs, and its process id, unless it does not run."""
    facts = state.actors(actor._actor_id.hex())
    return (facts["Address"]["NodeID"], facts["Pid"]) if facts.get("State") == "ALIVE" else None


def auth_token() -> str:
    for header in get_auth_headers_if_auth_enabled({}).values():
        return str(header).removeprefix("Bearer ")
    raise InvalidInput("Ray's token guards the fleet's API, but Ray runs without one. Unset RAY_AUTH_MODE.")
