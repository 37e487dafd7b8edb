"""The SDK's entry: a connection to one cluster."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from rayfleet.client.action import Action, Result, delete_actions
from rayfleet.client.http import Endpoint, HttpTransport
from rayfleet.client.locate import find_transport
from rayfleet.client.older_heads import complete_action, complete_cluster, complete_node, require_newer_head
from rayfleet.client.session import LONG_PATIENCE, PATIENCE, POLL, Deadline, Session, segment
from rayfleet.client.waiting import ids_by_name, wait_for
from rayfleet.errors import InvalidInput, LimitExceeded, NotFound, Unavailable
from rayfleet.protocol.views import ActionView, CostView, DryRunView, EventView, NodeTypeView, NodeView, State
from rayfleet.protocol.wire import (
    MOST_PAGE,
    ClusterView,
    NewTokenView,
    NodeOperation,
    Role,
    SecretView,
    TokenView,
)

if TYPE_CHECKING:
    from datetime import datetime

    from rayfleet.client.action import Duration
    from rayfleet.client.functions.executor import FleetExecutor
    from rayfleet.client.lease import Lease
    from rayfleet.client.services import Services
    from rayfleet.client.transfers import OnTransfer


def connect(
    cluster: str | os.PathLike[str] | None = None,
    *,
    token: str | None = None,
    timeout: "Duration | None" = None,
) -> "Fleet":
    """Connect to the cluster of a file or a URL.

    With neither: to the cluster this process runs in, else RAYFLEET_CLUSTER, else the one last brought up.
    `token` defaults to RAYFLEET_TOKEN, then to the cluster's own. `timeout` is for a first answer.
    Inside an action, it connects to that action's cluster as its user, unless RAYFLEET_CLUSTER is set.
    """
    session = Session(find_transport(cluster, token))
    if timeout is None:
        timeout = 3 if "://" in str(cluster or os.environ.get("RAYFLEET_CLUSTER")) else 20
    about = session.json("GET", "/v1/cluster", patience=LONG_PATIENCE, deadline=Deadline(timeout))
    if not isinstance(about, dict) or "role" not in about:
        raise Unavailable(f"{cluster} answers, but is not a rayfleet cluster. Check the URL.")
    return Fleet(session, about)  # type: ignore[arg-type]


class Fleet:
    """A connection to one cluster, made by `connect()`. Threads may share one."""

    def __init__(self, session: Session, about: ClusterView) -> None:
        self.name = about["name"]
        self._about = complete_cluster(about)
        self._session = session

    def submit(
        self,
        command: str | Sequence[object] | None = None,
        *,
        progress: "OnTransfer | None" = None,
        **fields: Any,
    ) -> Action:
        """Queue an action, whose fields are the keywords. It is stored by the time this returns.

        `progress`, such as `print`, is told how the upload of its local inputs is going.
        """
        from rayfleet.client.submission import submit

        if isinstance(command, Mapping):
            raise InvalidInput("submit takes an action's fields as keywords; write submit(**fields).")
        [id] = submit(self._session, "/v1/actions", [fields | {"command": command}], progress)
        return Action(self._session, id)

    def submit_many(
        self, specs: Iterable[Mapping[str, Any]], *, progress: "OnTransfer | None" = None
    ) -> list[Action]:
        """Queue several actions. All are accepted, or none."""
        from rayfleet.client.submission import submit

        return [Action(self._session, id) for id in submit(self._session, "/v1/actions", specs, progress)]

    def dry_run(self, specs: Iterable[Mapping[str, Any]]) -> DryRunView:
        """Say what submitting these would launch and cost. Nothing is uploaded."""
        from rayfleet.client.submission import Draft, plan

        return Draft(self._session, specs, with_ids=False).preview(partial(plan, self._session))

    def reserve(self, *, timeout: "Duration | None" = None, **fields: Any) -> "Lease":
        """Wait, for `timeout` at most, for room such as `gpu_memory="4GiB"`, and hold it."""
        from rayfleet.client.lease import Lease
        from rayfleet.client.submission import submit

        deadline = Deadline(timeout)
        [id] = submit(self._session, "/v1/leases", [fields])
        return Lease(self._session, id, deadline)

    def executor(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        idle: "Duration | None" = "5m",
        progress: "OnTransfer | None" = None,
        **fields: Any,
    ) -> "FleetExecutor":
        """Make a `concurrent.futures.Executor` whose workers are actions with these fields.

        Workers are started as calls need them, up to `max_workers` (4 by default). Each runs
        `initializer(*initargs)` once, and ends when it has had no call for `idle`.
        """
        from rayfleet.client.functions.executor import FleetExecutor

        return FleetExecutor(self._session, fields, max_workers, initializer, initargs, idle, progress)

    def action(self, id: str) -> Action:
        """Find an action by its id, a unique start of that, or its name. Your own come first."""
        as_typed = not hasattr(id, "id")
        id = getattr(id, "id", id)  # an Action, a Result or a Lease
        if "/" in str(id):  # only a name can have one, and a path cannot carry it
            named = self._action_views(name=id)
            views = [view for view in named if view["user"] == self._about["user"]] or named
            if len(views) != 1:
                raise NotFound(f"{len(views) or 'No'} actions are named {id!r}; give an id.")
            return Action(self._session, views[0]["id"], views[0])
        view = complete_action(self._session.json("GET", f"/v1/actions/{segment(id)}", as_typed=as_typed))
        return Action(self._session, view["id"], view)

    def actions(
        self,
        state: str | Iterable[str] | None = None,
        *,
        labels: Mapping[str, object] | None = None,
        name: str | None = None,
        project: str | None = None,
        service: str | None = None,
        limit: int | None = None,
    ) -> list[Action]:
        """List the actions that match every filter given, oldest first."""
        views = self._action_views(state, labels, limit, name=name, project=project, service=service)
        return [Action(self._session, view["id"], view) for view in views]

    def wait(
        self,
        actions: Iterable[Action | str],
        timeout: "Duration | None" = None,
        *,
        until: str = "ended",
        progress: Callable[[list[Result]], object] | None = None,
    ) -> list[Result]:
        """Wait for several actions, as `Action.wait` does. `progress` gets them all about once a second."""
        report = (lambda views: progress(_results(views))) if progress else None
        deadline = Deadline(timeout)
        each = _listed(actions)
        meant = ids_by_name(self._session, [item for item in each if isinstance(item, str)], deadline)
        ids = [meant[item] if isinstance(item, str) else item.id for item in each]
        return _results(wait_for(self._session, ids, deadline, until, report))

    def delete(self, actions: Iterable[Action | Result | str]) -> list[str]:
        """Delete ended actions with their logs and outputs, for good, and return their ids.

        All go, or none. Text must be a whole id.
        """
        ids = [item if isinstance(item, str) else item.id for item in _listed(actions)]
        return delete_actions(self._session, ids)

    def counts(self) -> dict[State, int]:
        """Count the actions in each state."""
        return dict(self._session.json("GET", "/v1/counts"))

    def nodes(self) -> list[NodeView]:
        """List the nodes, with their cards and slices."""
        return [complete_node(view) for view in self._session.json("GET", "/v1/nodes")]

    def node_types(self) -> list[NodeTypeView]:
        """List the node types, with their prices and availability."""
        return list(self._session.json("GET", "/v1/node-types"))

    def add_node(
        self,
        type: str,
        *,
        name: str | None = None,
        keep_for: "Duration | None" = None,
        idle: "Duration | None" = None,
    ) -> str:
        """Rent a machine and keep it for a time, or until it has idled for one. Returns its name."""
        body = {"type": type, "name": name, "keep_for": keep_for, "idle": idle}
        return str(self._session.json("POST", "/v1/nodes", body, repeatable=False)["name"])

    def operate_node(self, operation: NodeOperation, node: str, *, force: bool = False) -> None:
        """`stop`, `restart`, `drain` or `delete` a node, by its id or name.

        `delete` with `force` terminates it at once. What its actions have not saved is lost.
        """
        query = {}
        if force:
            require_newer_head(self._session, "deleting a node by force")
            query["force"] = "true"
        path = f"/v1/nodes/{segment(node)}/{segment(operation)}"
        self._session.json("POST", path, query=query, repeatable=False)

    def cost(self, by: str = "action", *, since: "datetime | float | None" = None) -> CostView:
        """Split the bill by `action`, `project`, `type` or `label:KEY`, from a datetime or Unix seconds."""
        if not (since is None or isinstance(since, int | float) or hasattr(since, "timestamp")):
            raise InvalidInput(f"since is a datetime or Unix seconds, not {since!r:.40}.")
        moment = since if since is None or isinstance(since, int | float) else since.timestamp()
        view: CostView = self._session.json("GET", "/v1/cost", query={"by": by, "since": moment})
        return view

    def events(self, after: int = 0, *, follow: bool = False) -> Iterator[EventView]:
        """Yield the events in order, from the one that follows number `after`."""
        while True:
            query = {"after": after, "wait": POLL if follow else 0}
            patience = LONG_PATIENCE if follow else PATIENCE
            page = self._session.json("GET", "/v1/events", query=query, patience=patience)
            yield from page
            if page:
                after = page[-1]["number"]
            if not follow and len(page) < MOST_PAGE:
                return

    def set_secret(self, name: str, value: str) -> None:
        """Store a secret on the head, for actions to use by name."""
        self._session.json("PUT", f"/v1/secrets/{segment(name)}", {"value": value})

    def secrets(self) -> list[SecretView]:
        """List the secrets' names. A value is never read back."""
        return list(self._session.json("GET", "/v1/secrets"))

    def delete_secret(self, name: str) -> None:
        self._session.json("DELETE", f"/v1/secrets/{segment(name)}", repeatable=False)

    def create_token(
        self, user: str, role: Role = "submit", *, expires_in: "Duration | None" = None
    ) -> NewTokenView:
        """Make a token for a user. Its text is in this answer only."""
        body = {"user": user, "role": role, "expires_in": expires_in}
        view: NewTokenView = self._session.json("POST", "/v1/tokens", body, repeatable=False)
        return view

    def tokens(self) -> list[TokenView]:
        return list(self._session.json("GET", "/v1/tokens"))

    def revoke_token(self, id_or_user: str) -> list[TokenView]:
        """Revoke one token, or all of a user's. Returns those revoked."""
        return list(self._session.json("DELETE", f"/v1/tokens/{segment(id_or_user)}", repeatable=False))

    @cached_property
    def services(self) -> "Services":
        from rayfleet.client.services import Services

        return Services(self._session)

    def close(self) -> None:
        """Close the idle connections. Actions go on."""
        self._session.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Fleet({self.name!r})"

    def _action_views(
        self,
        state: str | Iterable[str] | None = None,
        labels: Mapping[str, object] | None = None,
        limit: int | None = None,
        **filters: str | None,
    ) -> list[ActionView]:
        """Fetch the views of the actions that match, page by page."""
        pairs = _label_pairs(labels)
        states = [state] if isinstance(state, str) else list(state or ())
        query: dict[str, object] = {"state": [word.lower() for word in states], "label": pairs, **filters}
        views: list[ActionView] = []
        most = MOST_PAGE
        while limit is None or len(views) < limit:
            wanted = most if limit is None else min(most, limit - len(views))
            try:
                page = self._session.json("GET", "/v1/actions", query=query | {"limit": wanted})
            except LimitExceeded:  # they are too large for one reply
                most = wanted // 2
                if not most:
                    raise
                continue
            views += map(complete_action, page)
            if len(page) < wanted:
                break
            query["after"] = page[-1]["id"]
        return views

    def _check_nodes(self) -> Any:
        return self._session.json("GET", "/v1/node-checks")

    def _endpoint(self) -> Endpoint:
        """Say where a browser on this machine reaches the API, and with which token."""
        transport = self._session.transport
        if not isinstance(transport, HttpTransport):
            raise InvalidInput("The API has no address on this node; run this on the head or your machine.")
        return transport.locator.locate()


def _results(views: list[ActionView]) -> list[Result]:
    return [Result(view) for view in views]


def _listed(actions: Iterable[Action | Result | str]) -> list[Action | Result | str]:
    return [actions] if isinstance(actions, str | Action | Result) else list(actions)


def _label_pairs(labels: Mapping[str, object] | None) -> list[str]:
    """Spell labels as KEY=VALUE, with true and false as the scheduler stores them."""
    if not isinstance(labels, Mapping | None):
        raise InvalidInput(f'labels is a dict such as {{"sweep": "lr"}}, not {labels!r:.40}.')
    pairs = []
    for key, value in (labels or {}).items():
        text = str(value).lower() if isinstance(value, bool) else value
        pairs.append(f"{key}={text}")
    return pairs
