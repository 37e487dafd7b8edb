"""Services in the SDK: `fleet.services`."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from rayfleet.client.locate import local_port
from rayfleet.client.session import LONG_PATIENCE, PATIENCE, Deadline, Session, segment
from rayfleet.errors import Conflict, FleetError, InvalidInput, NotFound, WaitTimeout
from rayfleet.protocol.lines import lines_of
from rayfleet.protocol.service_views import ServicePlanView, ServiceView
from rayfleet.specs.programs import without_other_program

if TYPE_CHECKING:
    from rayfleet.client.action import Duration
    from rayfleet.client.submission import Actions, Draft, TreeSizes
    from rayfleet.client.transfers import OnTransfer

_PATH = "/v1/services"


class LogLine(NamedTuple):
    replica: str
    text: str


class Services:
    """Deploys and finds the services of one cluster."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def deploy(
        self,
        spec: Mapping[str, Any] | None = None,
        *,
        force: bool = False,
        new_token: bool = False,
        progress: "OnTransfer | None" = None,
        **fields: Any,
    ) -> "Service":
        """Create or update a service from a service file's fields. Its address takes requests from now on.

        `force` makes a new version even if nothing changed; `new_token` replaces the service's token.
        """
        [service] = self._draft(spec, fields, progress).upload(check=partial(self._plan, force=force))
        body = _request(service, force) | {"new_token": new_token}
        view = self._session.json("POST", _PATH, body, repeatable=not force)
        return Service(self._session, view, deployed=True)

    def dry_run(
        self, spec: Mapping[str, Any] | None = None, *, force: bool = False, **fields: Any
    ) -> ServicePlanView:
        """Say what deploying would change and launch; on Kubernetes, give its manifests."""
        return self._draft(spec, fields, None).exact_preview(partial(self._plan, force=force))

    def get(self, name: str) -> "Service":
        return Service(self._session, self._session.json("GET", f"{_PATH}/{segment(name)}"))

    def list(self) -> "list[Service]":
        return [Service(self._session, view) for view in self._session.json("GET", _PATH)]

    def _draft(self, spec: object, fields: dict[str, Any], progress: "OnTransfer | None") -> "Draft":
        from rayfleet.client.submission import Draft

        if not isinstance(spec, Mapping | None):
            raise InvalidInput(f"A service is a dict of its fields, or keywords, not {spec!r:.60}.")
        service = {**without_other_program(spec or {}, fields), **fields}
        return Draft(self._session, [service], with_ids=False, progress=progress, form="service")

    def _plan(self, services: "Actions", _: "TreeSizes", force: bool) -> ServicePlanView:
        plan: ServicePlanView = self._session.json(
            "POST", "/v1/dry-run/service", _request(services[0], force)
        )
        return plan


def _request(service: dict[str, Any], force: bool) -> dict[str, Any]:
    from rayfleet.client.submission import submitter

    return {"service": service, "submitter": submitter(), "force": force}


class Service:
    """A deployed service. `info` is how it was last seen; `refresh`, `wait` and `scale` look again."""

    def __init__(self, session: Session, view: ServiceView, deployed: bool = False) -> None:
        self.name = view["name"]
        self._session = session
        self._path = f"{_PATH}/{segment(self.name)}"
        self._view = view
        self._awaited = view["latest_version"] if deployed else None

    @property
    def info(self) -> ServiceView:
        return {**self._view, "url": self.url}

    @property
    def url(self) -> str | None:
        """Its address as this machine reaches it: through an SSH tunnel, where the API needs one."""
        url = self._view["url"]
        parts = urlsplit(url or "")
        if self._view["pool"] is None and parts.scheme == "http" and parts.port:
            port = local_port(self._session.transport, parts.port) or parts.port
            return f"http://127.0.0.1:{port}{parts.path}"
        return url

    @cached_property
    def token(self) -> str:
        """The token that opens this service and nothing else."""
        return str(self._session.json("GET", f"{self._path}/token")["token"])

    @property
    def headers(self) -> dict[str, str]:
        """The headers that a request to `url` needs."""
        guarded = self._view["auth"] == "token" and self._view["pool"] is None
        return {"Authorization": f"Bearer {self.token}"} if guarded else {}

    def refresh(self) -> ServiceView:
        self._view = self._session.json("GET", self._path)
        return self.info

    def wait(
        self, timeout: "Duration | None" = None, *, progress: Callable[[ServiceView], object] | None = None
    ) -> ServiceView:
        """Wait until the version that was deployed, or else the latest, is the only one serving.

        Raises a FleetError with the cause if that version is given up or replaced.
        """
        deadline = Deadline(timeout)
        pause = 0.02
        while True:
            view: ServiceView = self._session.poll("GET", self._path, None, deadline)
            self._view = view
            self._raise_if_given_up(view)
            if view["state"] in ("ready", "idle"):
                return self.info
            if not deadline.left():
                cause = f" ({view['reason'].rstrip('.')})" if view["reason"] else ""
                raise WaitTimeout(f"{self.name} is still {view['state']}{cause}. It goes on regardless.")
            if progress:
                progress(view)
            time.sleep(deadline.left(pause))
            pause = min(1.3 * pause, 1)

    def _raise_if_given_up(self, view: ServiceView) -> None:
        if self._awaited not in (None, view["latest_version"]):
            raise Conflict(f"Version {self._awaited} of {self.name} was replaced by another deployment.")
        if view["failure"] or view["state"] == "failed":
            kept = f" Version {view['version']} goes on serving." if view["version"] else ""
            cause = (view["failure"] or view["reason"] or "it has failed").rstrip(".")
            raise FleetError(f"{self.name}: {cause}.{kept} See: rayfleet service logs {self.name}")

    def scale(
        self, replicas: int | None = None, *, min_scale: int | None = None, max_scale: int | None = None
    ) -> ServiceView:
        """Pin the number of replicas, or set new bounds. 0 stops them all until the next request."""
        body = {"replicas": replicas, "min_scale": min_scale, "max_scale": max_scale}
        self._view = self._session.json("POST", f"{self._path}/scale", body)
        return self.info

    def logs(self, follow: bool = False, *, tail: int | None = None) -> Iterator[LogLine]:
        """Yield the log lines of its replicas, and of the latest that ended.

        With `follow` it goes on, with new replicas too, until the service is deleted.
        """
        cursors: dict[str, str] = {}
        path = f"{self._path}/logs"
        patience = LONG_PATIENCE if follow else PATIENCE
        page = self._session.json("GET", path, query={"tail": tail})
        while page or follow:
            for part in page:
                cursors[part["replica"]] = part["cursor"]
                if not part["cursor"]:
                    del cursors[part["replica"]]
                yield from _log_lines(part["replica"], part["text"])
            if not page:
                time.sleep(0.5)
            query = {"cursor": [f"{replica}={cursor}" for replica, cursor in cursors.items()]}
            try:
                page = self._session.json("GET", path, query=query, patience=patience)
            except NotFound:
                return

    def delete(self) -> None:
        """Delete it. Its address closes at once, and requests under way finish before its replicas stop."""
        self._session.json("DELETE", self._path, repeatable=False)

    def __repr__(self) -> str:
        return f"Service({self.name!r})"


def _log_lines(replica: str, text: str) -> Iterator[LogLine]:
    return (LogLine(replica, line) for line in lines_of([text.encode()]))
