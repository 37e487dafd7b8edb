"""Gets along with a head that is older than this client.

A field that the head does not know is null, as any unknown value is, so nothing else need look for it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from rayfleet.client.session import Session
from rayfleet.errors import InvalidInput
from rayfleet.protocol.views import ActionView, NodeView
from rayfleet.protocol.wire import ClusterView
from rayfleet.specs.variables import extends_itself, named_in

_WITH_DATA = 2
_WITH_PROGRAMS = 3
_WITH_FRAMEWORKS = 4
WITH_TERMINALS = 5  # also Ray clusters, functions and environments
_PROTOCOL_OF_FIELDS = {
    **dict.fromkeys(("inputs", "outputs", "sync", "resume_from", "resumes"), _WITH_DATA),
    **dict.fromkeys(("script", "keep_prefix"), _WITH_PROGRAMS),
    **dict.fromkeys(("gpu_ids", "gpu_limit", "port"), _WITH_FRAMEWORKS),
    **dict.fromkeys(("entrypoint", "user", "ipc", "ulimits", "devices", "runtime"), _WITH_FRAMEWORKS),
    **dict.fromkeys(("tty", "keep_warm", "keep_on_failure", "python", "nodes", "ray"), WITH_TERMINALS),
}


def require_newer_head(session: Session, wanted: str, protocol: int = _WITH_DATA) -> None:
    """Refuse what a head before this protocol would not understand, or would silently pass over."""
    if (complete_cluster(session.json("GET", "/v1/cluster"))["protocol"] or 1) < protocol:
        raise InvalidInput(
            f"This cluster runs a rayfleet that is too old for {wanted}; "
            "upgrade the head with: rayfleet up FILE"
        )


def require_head_for(session: Session, actions: list[dict[str, Any]]) -> None:
    """Refuse actions or services that have something which is newer than the head."""
    if newest := max((novelty for fields in actions for novelty in _novelties(fields)), default=None):
        protocol, wanted = newest
        require_newer_head(session, wanted, protocol)


def _novelties(fields: dict[str, Any]) -> Iterator[tuple[int, str]]:
    for name in _PROTOCOL_OF_FIELDS.keys() & fields.keys():
        yield _PROTOCOL_OF_FIELDS[name], f"`{name}`"
    lines = fields.get("requirements")
    for line in map(str, lines if isinstance(lines, list) else ()):
        if line.partition("[")[0].endswith(("uv.lock", "pyproject.toml")):
            yield WITH_TERMINALS, f"{line} in `requirements`"
    check = fields.get("health_check")
    commands = [fields.get("command"), check.get("command") if isinstance(check, Mapping) else None]
    for command in commands:
        for name in named_in(command):
            yield _WITH_PROGRAMS, f"$({name}) in a list"
    env = fields.get("env")
    for name, value in env.items() if isinstance(env, Mapping) else ():
        if extends_itself(name, str(value)):
            yield _WITH_PROGRAMS, f"a variable that extends itself, as {name} does"


def complete_cluster(view: ClusterView) -> ClusterView:
    view.setdefault("protocol", None)
    return view


def complete_action(view: ActionView) -> ActionView:
    view.setdefault("reason_code", None)
    view.setdefault("gpu_limit", None)
    view.setdefault("saved", None)
    view.setdefault("slowed", None)
    view.setdefault("unsaved_until", None)
    view.setdefault("parent", None)
    view.setdefault("role", None)
    view.setdefault("parts", [])
    view.setdefault("kept_until", None)
    for attempt in view["attempts"]:
        attempt.setdefault("reason_code", None)
        attempt.setdefault("lost", None)
    return view


def complete_node(view: NodeView) -> NodeView:
    view.setdefault("drives", None)
    view.setdefault("foreign_containers", None)
    view.setdefault("protocol", None)
    return view
