"""Takes users' questions about, and changes to, the services on the fleet's own nodes."""

import secrets
from dataclasses import replace
from typing import Literal

from rayfleet.errors import Conflict, LimitExceeded, NotFound
from rayfleet.protocol.service_views import ServiceLogView, ServicePlanView, ServiceView
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.access.removals import confirm
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.services.address import Address
from rayfleet_actors.head.services.deployment import Deployment, News
from rayfleet_actors.head.services.driver import Driver
from rayfleet_actors.head.services.inputs import check_stored, pinned, trees_of
from rayfleet_actors.head.services.logs import read_logs
from rayfleet_actors.head.services.records import SHELF, Record, Version, load_record
from rayfleet_actors.head.services.scaling import within_bounds
from rayfleet_actors.head.services.unreadable import UnreadableService
from rayfleet_actors.head.services.views import service_view
from rayfleet_actors.head.stored import Unreadable
from rayfleet_actors.protocol.gateway import GatewayLink, token_digest
from rayfleet_actors.protocol.messages import Submitter
from rayfleet_actors.waiting import in_turns

MOST_SERVICES = 500
_TAKEOVER_POLL_SECONDS = 1

_Change = Literal["create", "new version", "settings", "none"]


class Controller:
    def __init__(self, runtime: Runtime, gateway: GatewayLink) -> None:
        self._runtime = runtime
        self._scheduler = runtime.scheduler
        self._gateway = gateway
        self._address = Address(runtime)
        self._clock = Clock()
        self._services: dict[str, Deployment] = {}
        self._unreadable: dict[str, UnreadableService] = {}
        self._load()
        runtime.library.inventory.keepers += [self._code_digests, self._trees]
        self._driver = Driver(runtime, gateway, self._address.listener, self._services, self._clock)

    def _load(self) -> None:
        shelf = self._scheduler.store.shelf(SHELF)
        names = shelf.keys()
        for name in names:
            try:
                record = load_record(name, shelf.get(name))
            except Unreadable as error:
                self._unreadable[name] = UnreadableService(self._scheduler, name, error)
            else:
                self._services[name] = Deployment(self._scheduler, record, self._clock.steady())

    def start(self) -> None:
        self._driver.start()
        self._runtime.spawn(self._stop_forgotten_replicas())

    async def _stop_forgotten_replicas(self) -> None:
        """Stop what a restored head has adopted, but no service in its copy knows of. Nothing else would."""
        while self._scheduler.is_taking_over:
            await self._runtime.changed(None, _TAKEOVER_POLL_SECONDS)
        known = {id for service in self._services.values() for id in service.record.slots}
        for id, service in self._scheduler.live_replicas().items():
            if id not in known and service not in self._unreadable:
                self._scheduler.stop(id, "its service has no record of it", "replica_retired")

    async def catch_up(self) -> None:
        await self._driver.catch_up()

    # What users read.

    def names(self) -> list[str]:
        live = [name for name, service in self._services.items() if not service.record.deleted]
        return sorted([*live, *self._unreadable])

    def _code_digests(self) -> set[str]:
        """Name the uploaded code that a replica may yet need."""
        digests = set()
        for service in self._services.values():
            for version in service.record.kept_versions:
                if digest := _uploaded_code(version.spec):
                    digests.add(digest)
        for unreadable in self._unreadable.values():
            digests |= unreadable.code_digests()
        return digests

    def _trees(self) -> set[str]:
        """Name the stored inputs that a replica may yet need, though none is running."""
        trees: set[str] = set()
        for service in self._services.values():
            for version in service.record.kept_versions:
                trees.update(trees_of(version.spec).values())
        for unreadable in self._unreadable.values():
            trees |= unreadable.trees()
        return trees

    def show(self, name: str) -> ServiceView:
        if name in self._unreadable:
            return self._unreadable[name].view()
        return self._view(self._find(name))

    def token(self, name: str) -> str:
        sealed = self._find(name).record.sealed_token
        try:
            return self._runtime.secrets.unseal(sealed, name)
        except Conflict:
            raise Conflict(
                f"The token of {name} was stored under another key than the head has now. It still works; "
                "to get one that can be shown, deploy with --new-token."
            ) from None

    def logs(self, name: str, cursors: dict[str, str], tail: int | None) -> list[ServiceLogView]:
        record = self._find(name).record
        return read_logs(self._scheduler, [*record.ended, *record.slots], cursors, tail)

    async def plan(
        self, spec: ServiceSpec, user: str | None, submitter: Submitter, force: bool
    ) -> ServicePlanView:
        spec = pinned(spec, self._scheduler, user)
        self._scheduler.check([spec.action()])  # refuses what no replica could ever run
        change, more_replicas = self._planned(spec, submitter, force)
        placement = await in_turns(
            self._scheduler.dry_run_in_steps([spec.action()] * more_replicas, {}, user)
        )
        return ServicePlanView(name=spec.name, change=change, placement=placement, manifests=[])

    def _planned(self, spec: ServiceSpec, submitter: Submitter, force: bool) -> tuple[_Change, int]:
        """Say what deploying would change, and how many replicas it would start."""
        settings = spec.autoscaling
        initial = max(settings.initial_scale, settings.fewest)
        if spec.name not in self.names():
            return "create", initial
        record = self._find(spec.name).record
        same = None if force else self._same_version(record, spec, submitter)
        if same is None:
            return "new version", max(initial, record.desired, 1)
        lacking = max(settings.fewest - record.desired, 0)
        if same.spec == spec and same is record.latest:
            return "none", lacking
        return "settings", lacking

    # What users change.

    async def deploy(
        self, spec: ServiceSpec, user: str | None, submitter: Submitter, force: bool, new_token: bool
    ) -> ServiceView:
        await self._runtime.sources.check([pinned(spec, self._scheduler, user).action()])
        # From here until it is stored nothing is awaited, so collection cannot take what is checked.
        spec = pinned(spec, self._scheduler, user)
        self._check_runnable(spec)
        now = self._clock.steady()
        if spec.name in self.names():
            record = self._find(spec.name).record.copy()
            if new_token:
                record.sealed_token, record.token_digest = self._new_token(spec.name)
        else:
            record = self._new_record(spec.name, user, now)
        same = None if force else self._same_version(record, spec, submitter)
        if same:
            _change_settings(record, same, spec)
        else:
            record.versions += 1
            record.trial = Version(record.versions, spec, user, submitter, deployed_at=now)
        service = self._services.get(spec.name) or Deployment(self._scheduler, record, now)
        service.change(record, now, News("deployed", record.latest))
        self._services[spec.name] = service
        await self._driver.until_routed()
        if new_token:
            await confirm(self._runtime.copied, "The service's old token is revoked")
        return self._view(service)

    async def scale(
        self, name: str, min_scale: int | None, max_scale: int | None, sleep: bool
    ) -> ServiceView:
        service = self._find(name)
        record = service.record.copy()
        if record.current.given_up:
            raise Conflict(f"The service {name} has no version that works; deploy one first.")
        for version in filter(None, (record.serving, record.candidate)):
            version.spec = version.spec.rescaled(min_scale, max_scale)
        if sleep:
            record.desired = 0
            record.settling = False
        _keep_within_bounds(record)
        service.change(record, self._clock.steady())
        await self._driver.until_routed()
        return self.show(name)

    async def delete(self, name: str) -> None:
        if name in self._unreadable:
            self._unreadable[name].delete()
            del self._unreadable[name]
            return
        service = self._find(name)
        record = service.record.copy()
        record.deleted = True
        service.change(record, self._clock.steady(), News("deleted", record.current, "on request"))
        await self._driver.until_routed()

    def _find(self, name: str) -> Deployment:
        if name in self._unreadable:
            raise Conflict(self._unreadable[name].explanation)
        service = self._services.get(name)
        if service is None or service.record.deleted:
            raise NotFound(f"There is no service {name[:100]!r}. `rayfleet service ls` lists them.")
        return service

    def _view(self, service: Deployment) -> ServiceView:
        url = self._address.url(self._gateway.port)
        return service_view(service.replicas, url, self._driver.gateway_problem)

    def _check_runnable(self, spec: ServiceSpec) -> None:
        self._scheduler.check([spec.action()])  # refuses what no replica could ever run
        digest = _uploaded_code(spec)
        if digest and not self._runtime.library.has_code(digest):
            raise InvalidFields([(("code",), "that folder is not on the head; deploy with the SDK or CLI")])
        check_stored(spec, self._scheduler)

    def _new_record(self, name: str, user: str | None, now: float) -> Record:
        if len(self.names()) >= MOST_SERVICES:
            raise LimitExceeded(f"A cluster has at most {MOST_SERVICES} services; delete one first.")
        record = Record(name, user, self._clock(), *self._new_token(name))
        if namesake := self._services.get(name):  # it was deleted, and its replicas are still draining
            record.versions = namesake.record.versions
            for id, slot in namesake.record.slots.items():
                record.slots[id] = replace(slot, retired_at=slot.retired_at or now)
        return record

    def _new_token(self, name: str) -> tuple[str, str]:
        """Make a token, and give it sealed and as a digest."""
        token = f"rfs_{secrets.token_hex(24)}"
        return self._runtime.secrets.seal(token, name), token_digest(token.encode())

    def _same_version(self, record: Record, spec: ServiceSpec, submitter: Submitter) -> Version | None:
        """Find a working version whose replicas are what this spec would start."""
        has_own_files = spec.code or spec.image or spec.workdir
        runs_in_folder = self._runtime.config.cloud == "local" and not has_own_files
        for version in filter(None, (record.candidate, record.serving)):
            moved = runs_in_folder and version.submitter.folder != submitter.folder
            if version.spec.same_replicas(spec) and not (moved or version.halted):
                return version
        return None


def _uploaded_code(spec: ServiceSpec) -> str | None:
    return spec.code if spec.code and UPLOADED_CODE.fullmatch(spec.code) else None


def _change_settings(record: Record, version: Version, spec: ServiceSpec) -> None:
    """Give a version new settings. If it is the serving one, any later version is dropped."""
    version.spec = spec
    if version is not record.trial:
        record.trial = None
    _keep_within_bounds(record)


def _keep_within_bounds(record: Record) -> None:
    if record.serving:
        record.desired = within_bounds(record.desired, record.serving.spec.autoscaling)
