"""A place that runs services by itself, as Kubernetes does."""

from collections.abc import Mapping
from typing import Any, Protocol

from rayfleet.protocol.service_views import ServiceLogView, ServiceView
from rayfleet.specs.service import ServiceSpec


class ServiceBackend(Protocol):
    """It is called on the scheduler's loop, raises FleetErrors, and refuses what it cannot honour.

    It alone remembers its services. An unknown name raises NotFound.
    """

    async def manifests(self, spec: ServiceSpec, user: str | None) -> list[dict[str, Any]]:
        """What `deploy` would apply, without the values of secrets."""

    async def deploy(self, spec: ServiceSpec, user: str | None, force: bool) -> ServiceView:
        """Create or update it, without waiting. `force` makes a new version even of an unchanged one."""

    async def services(self) -> list[ServiceView]:
        """While the pool is out of reach, those last seen, with that as their reason."""

    async def show(self, name: str) -> ServiceView: ...

    async def logs(self, name: str, cursors: Mapping[str, str], tail: int | None) -> list[ServiceLogView]:
        """Whole lines from each replica whose cursor has moved; nothing once all is read.

        A replica without a cursor is read from its start, or from its last `tail` lines.
        """

    async def scale(self, name: str, min_scale: int | None, max_scale: int | None) -> ServiceView:
        """None leaves that bound as it is."""

    async def delete(self, name: str) -> None: ...
