"""Services in the pool. Kubernetes alone remembers them."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from rayfleet.errors import Conflict, FleetError, InvalidInput, NotFound
from rayfleet.protocol.service_views import ServiceLogView, ServiceView
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.kinds import apply_kind, generate_secrets
from rayfleet.specs.kubernetes import CLUSTER_LABEL, KubernetesSettings, label_value
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.pools.kubernetes import causes, teardown, workloads
from rayfleet_actors.head.pools.kubernetes.api import (
    AUTOSCALER,
    DEPLOYMENT,
    KNATIVE,
    POD,
    RAY_CLUSTER,
    SECRET,
    SERVICE,
    Api,
    Kind,
    Object,
    Refused,
    Unreachable,
)
from rayfleet_actors.head.pools.kubernetes.logs import Cursor, read_lines
from rayfleet_actors.head.pools.kubernetes.ownership import (
    SERVICE_LABEL,
    VERSION_LABEL,
    Owner,
    labels_of,
    owned,
)
from rayfleet_actors.head.pools.kubernetes.pods import secret_manifests
from rayfleet_actors.head.pools.kubernetes.service_views import service_view
from rayfleet_actors.head.pools.kubernetes.workloads import Version
from rayfleet_actors.head.runtime import Runtime

_LIST_SECONDS = 10

Workload = tuple[Kind, Object]


class Services:
    def __init__(
        self,
        runtime: Runtime,
        api: Api,
        owner: Owner,
        settings: KubernetesSettings,
        problem: Callable[[], str | None],
    ) -> None:
        self._runtime, self._api, self._owner, self._settings = runtime, api, owner, settings
        self._problem = problem
        self._changing = asyncio.Lock()
        self._last_seen: list[ServiceView] = []

    async def services(self) -> list[ServiceView]:
        if (problem := self._problem()) is None:
            try:
                async with asyncio.timeout(_LIST_SECONDS):
                    self._last_seen = await self._views(await self._workloads(SERVICE_LABEL), SERVICE_LABEL)
                return self._last_seen
            except (FleetError, TimeoutError) as error:
                problem = str(error) or "Kubernetes did not answer in time"
        return [{**view, "reason": f"as last seen. {problem}"} for view in self._last_seen]

    async def show(self, name: str) -> ServiceView:
        [view] = await self._views([await self._existing(name)], _named(name))
        self._last_seen = [*(each for each in self._last_seen if each["name"] != name), view]
        return view

    async def manifests(self, spec: ServiceSpec, user: str | None) -> list[Object]:
        kind, version, _ = await self._next(spec, user, force=False)
        labels, blanks = version.labels(self._owner), dict.fromkeys(version.secret_variables, "?")
        secrets = secret_manifests(version.spec, version.secret, labels, blanks)
        made = [each for _, each in workloads.manifests(version, kind, self._owner, self._settings)]
        made += [{**secret, "data": dict.fromkeys(secret["data"], "")} for secret in secrets]
        namespace = await self._api.namespace()
        return [{**each, "metadata": {**each["metadata"], "namespace": namespace}} for each in made]

    async def deploy(self, spec: ServiceSpec, user: str | None, force: bool) -> ServiceView:
        async with self._changing:
            kind, version, values = await self._next(spec, user, force)
            await self._apply(kind, version, values)
            self._announce("deployed", version)
            view = await self.show(spec.name)
            if view["version"]:
                kept = f"{VERSION_LABEL} notin ({view['version']},{version.number})"
                await self._api.delete_all(SECRET, f"{self._ours(spec.name)},{kept}")
        return view

    async def scale(self, name: str, min_scale: int | None, max_scale: int | None) -> ServiceView:
        async with self._changing:
            kind, workload = await self._existing(name)
            version = self._made(kind, workload)
            await self._apply(kind, version._replace(spec=version.spec.rescaled(min_scale, max_scale)), {})
        return await self.show(name)

    async def delete(self, name: str) -> None:
        async with self._changing:
            kind, workload = await self._existing(name)
            version = self._made(kind, workload)
            await teardown.remove_all(self._api, self._ours(name))
            self._last_seen = [each for each in self._last_seen if each["name"] != name]
            self._announce("deleted", version, "on request")

    async def logs(self, name: str, cursors: Mapping[str, str], tail: int | None) -> list[ServiceLogView]:
        await self._existing(name)
        pods = {pod["metadata"]["name"]: pod for pod in await self._api.find(POD, _named(name))}
        views = [ServiceLogView(replica=pod, text="", cursor="") for pod in cursors if pod not in pods]
        for pod in filter(lambda pod: causes.container_status(pods[pod]), pods):
            before = cursors.get(pod)
            with suppress(Refused):  # it has not started, or has just gone
                text, cursor = await read_lines(self._api, pod, _cursor(before), None if before else tail)
                if text:
                    after = f"{cursor.nanoseconds}:{cursor.length}"
                    views.append(
                        ServiceLogView(replica=pod, text=text.decode(errors="replace"), cursor=after)
                    )
        return views

    def _announce(self, change: str, version: Version, reason: str | None = None) -> None:
        data = {"state": change, "version": version.number, "reason": reason, "user": version.user}
        self._runtime.scheduler.announce("service.state", version.spec.name, data)

    def _ours(self, name: str) -> str:
        return f"{self._owner.selector_by_name},{_named(name)}"

    async def _workloads(self, selector: str) -> list[Workload]:
        """Ours first, then those labelled by hand. Other clusters' are left out."""

        async def of(kind: Kind) -> list[Workload]:
            try:
                offered = kind == DEPLOYMENT or await self._api.offers(kind)
                return [(kind, each) for each in await self._api.find(kind, selector)] if offered else []
            except Refused:
                if kind != RAY_CLUSTER:
                    raise
                return []

        cluster = label_value(self._owner.cluster)
        found = [
            (kind, each)
            for some in await asyncio.gather(*map(of, (KNATIVE, DEPLOYMENT, RAY_CLUSTER)))
            for kind, each in some
            if labels_of(each).get(CLUSTER_LABEL, cluster) == cluster
            and not each["metadata"].get("deletionTimestamp")
            # Knative hands our labels down to the Deployments that it makes.
            and not (kind == DEPLOYMENT and each["metadata"].get("ownerReferences"))
        ]
        return sorted(found, key=lambda workload: not self._owner.made(workload[1]))

    async def _existing(self, name: str) -> Workload:
        if problem := self._problem():
            raise Unreachable(f"The fleet's own nodes run no service {name[:70]!r}. {problem}")
        for workload in await self._workloads(_named(name)):
            return workload
        raise NotFound(f"There is no service {name[:70]!r}. List them with: rayfleet service ls")

    async def _views(self, found: list[Workload], selector: str) -> list[ServiceView]:
        pods = await self._api.find(POD, selector) if found else []

        def pods_of(workload: Object) -> list[Object]:
            return [
                pod for pod in pods if labels_of(pod)[SERVICE_LABEL] == labels_of(workload)[SERVICE_LABEL]
            ]

        return [service_view(kind, each, pods_of(each), self._settings) for kind, each in found]

    def _made(self, kind: Kind, workload: Object) -> Version:
        if self._owner.made(workload) and (version := workloads.version_of(workload)):
            return version
        raise _foreign(kind, workload)

    async def _next(
        self, spec: ServiceSpec, user: str | None, force: bool
    ) -> tuple[Kind, Version, dict[str, str]]:
        """What to apply. Secrets' values come with a new version only."""
        kinds = self._runtime.config.settings.kinds
        spec = ServiceSpec.parse(spec.dump() | apply_kind(ActionSpec.parse(spec.action()), kinds).dump())
        spec.check_runnable()
        if existing := await self._workloads(_named(spec.name)):
            kind, before = existing[0][0], self._made(*existing[0])
        else:
            kind, before = KNATIVE if await self._api.offers(KNATIVE) else DEPLOYMENT, None
        workloads.check_service(spec, self._settings, kind)
        for taken in (kind, SERVICE, *([AUTOSCALER] if kind == DEPLOYMENT else [])):
            found = await self._api.get(taken, spec.name)
            if found and not self._owner.made(found) and not (before and kind == KNATIVE):
                raise _foreign(taken, found)
        if before and not force and before.spec.same_replicas(spec):
            return kind, before._replace(spec=spec), {}
        stored = self._runtime.secrets.values(spec.secrets.values())
        values = {variable: stored[name] for variable, name in spec.secrets.items()}
        values |= generate_secrets(spec, kinds)
        return kind, Version(spec, before.number + 1 if before else 1, user, list(values)), values

    async def _apply(self, kind: Kind, version: Version, values: Mapping[str, str]) -> None:
        (_, workload), *others = workloads.manifests(version, kind, self._owner, self._settings)
        labels = version.labels(self._owner)
        secrets = secret_manifests(version.spec, version.secret, labels, values) if values else []
        try:
            for secret in secrets:
                await self._api.apply(SECRET, secret)
            made = await self._api.apply(kind, workload)
        except Refused:
            for secret in secrets:
                await self._api.delete(SECRET, secret["metadata"]["name"])
            raise
        for other, manifest in [*others, *((SECRET, secret) for secret in secrets)]:
            await self._api.apply(other, owned(manifest, kind, made))
        if AUTOSCALER not in dict(others) and kind == DEPLOYMENT:
            await self._api.delete_all(AUTOSCALER, self._ours(version.spec.name))


def _named(name: str) -> str:
    return f"{SERVICE_LABEL}={label_value(name)}"


def _cursor(text: str | None) -> Cursor:
    nanoseconds, _, length = (text or "0:0").partition(":")
    if not all(part.isdecimal() and len(part) < 20 for part in (nanoseconds, length)):
        raise InvalidInput("That is not a cursor of this service's log; leave it out to start afresh.")
    return Cursor(int(nanoseconds), int(length))


def _foreign(kind: Kind, found: Object) -> Conflict:
    return Conflict(
        f"This cluster did not make the {kind.name} {found['metadata']['name']} in the namespace "
        f"{found['metadata']['namespace']}, so it leaves it alone. Use kubectl on it, or choose another name."
    )
