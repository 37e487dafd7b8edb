"""A place that runs services by itself, as Kubernetes does."""

from collections.abc import Mapping
from typing import Any, Protocol

from rayfleet.protocol.service_views import ServiceLogView, ServiceView
from rayfleet.specs.service import ServiceSpec


class ServiceBackend(Protocol):
    """Runs and remembers a pool's services.

    It is called on the scheduler's loop, and refuses what it cannot honour with a FleetError. An unknown name
    raises NotFound.
    """

    async def manifests(self, spec: ServiceSpec, user: str | None) -> list[dict[str, Any]]:
        """Give what `deploy` would apply, without the values of secrets."""

    async def deploy(self, spec: ServiceSpec, user: str | None, force: bool) -> ServiceView:
        """Create or update it, without waiting. `force` makes a new version even of an unchanged one."""

    async def services(self) -> list[ServiceView]:
        """List the services. While the pool is out of reach, give those last seen, and say so."""

    async def show(self, name: str) -> ServiceView: ...

    async def logs(self, name: str, cursors: Mapping[str, str], tail: int | None) -> list[ServiceLogView]:
        """Read whole lines from each replica that has logged more. Give nothing once all is read.

        A replica without a cursor is read from its start, or from its last `tail` lines.
        """

    async def scale(self, name: str, min_scale: int | None, max_scale: int | None) -> ServiceView:
        """Set new bounds. None leaves that bound as it is."""

    async def delete(self, name: str) -> None: ...
