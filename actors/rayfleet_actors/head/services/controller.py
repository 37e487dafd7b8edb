"""The services on the fleet's own nodes: users' changes, and the loop that carries them out."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from rayfleet.errors import Conflict, LimitExceeded, NotFound, Unavailable
from rayfleet.protocol.service_views import ServiceLogView, ServicePlanView, ServiceView
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.services.address import Address
from rayfleet_actors.head.services.deployment import SHELF, Deployment
from rayfleet_actors.head.services.logs import read_logs
from rayfleet_actors.head.services.records import Record, Version
from rayfleet_actors.head.services.views import service_view
from rayfleet_actors.protocol.gateway import GatewayLink, Routes, Traffic, token_digest
from rayfleet_actors.protocol.messages import Submitter
from rayfleet_actors.waiting import happened

MOST_SERVICES = 500
_TICK_SECONDS = 1
_ROUTED_WITHIN = 45
_NO_TRAFFIC = Traffic({}, in_flight=0, queued=0, idle_since=0, load=[])

logger = logging.getLogger(__name__)


class Controller:
    def __init__(self, runtime: Runtime, gateway: GatewayLink) -> None:
        self._runtime, self._scheduler = runtime, runtime.scheduler
        self._gateway = gateway
        self._address = Address(runtime)
        self._shelf = runtime.scheduler.store.shelf(SHELF)
        self._load_after = now = time.time()
        self._services = {
            name: Deployment(self._scheduler, Record.load(data), now) for name, data in self._shelf.items()
        }
        self._routed = set(self._services)  # the names that the gateway may be serving
        self._caught_up = asyncio.Event()
        self._gateway_problem: str | None = None
        self._in_touch = asyncio.Event()  # while it is not set, nothing starts the gateway
        self._wake = asyncio.Event()
        self._passed = asyncio.Condition()
        self._complaints: dict[str, str] = {}

    def start(self) -> None:
        self._runtime.tokens.on_change.append(self._wake.set)
        for work in (self._run, self._hear_gateway, self._hear_scheduler):
            self._runtime.spawn(work())

    async def catch_up(self) -> None:
        """Until the gateway's first answer after a restart, every replica would look unready."""
        await happened(self._caught_up, _ROUTED_WITHIN)

    def names(self) -> list[str]:
        return sorted(name for name, service in self._services.items() if not service.record.deleted)

    def code_digests(self) -> set[str]:
        records = [service.record for service in self._services.values()]
        codes = {version.spec.code for r in records for version in (r.serving, r.trial) if version}
        return {code for code in codes if code and UPLOADED_CODE.fullmatch(code)}

    def show(self, name: str) -> ServiceView:
        return self._view(self._find(name))

    def _view(self, service: Deployment) -> ServiceView:
        return service_view(service, self._address.url(self._gateway.port), self._gateway_problem)

    def token(self, name: str) -> str:
        try:
            return self._runtime.secrets.unseal(self._find(name).record.sealed_token, name)
        except Conflict:
            raise Conflict(
                f"The token of {name} was stored under another key than the head has now. It still works; "
                "to get one that can be shown, deploy with --new-token."
            ) from None

    def logs(self, name: str, cursors: dict[str, str], tail: int | None) -> list[ServiceLogView]:
        record = self._find(name).record
        return read_logs(self._scheduler, [*record.ended, *record.slots], cursors, tail)

    def plan(self, spec: ServiceSpec, submitter: Submitter, force: bool) -> ServicePlanView:
        record = self._services[spec.name].record if spec.name in self.names() else None
        same = None if force or record is None else self._same_version(record, spec, submitter)
        change: Literal["create", "new version", "settings", "none"] = "create"
        count = max(spec.autoscaling.initial_scale, spec.autoscaling.fewest)
        self._scheduler.dry_run([spec.action()])
        if record and same:
            change = "none" if same.spec == spec and same is (record.trial or same) else "settings"
            count = max(spec.autoscaling.fewest - record.desired, 0)
        elif record:
            change, count = "new version", max(count, record.desired, 1)
        placement = self._scheduler.dry_run([spec.action()] * count)
        return ServicePlanView(name=spec.name, change=change, placement=placement, manifests=[])

    async def deploy(
        self, spec: ServiceSpec, user: str | None, submitter: Submitter, force: bool, new_token: bool
    ) -> ServiceView:
        self._scheduler.dry_run([spec.action()])  # refuses what no replica could ever run
        if spec.code and UPLOADED_CODE.fullmatch(spec.code) and not self._runtime.blobs.has_code(spec.code):
            raise InvalidFields([(("code",), "that folder is not on the head; deploy with the SDK or CLI")])
        now, service = time.time(), self._services.get(spec.name)
        if spec.name in self.names():
            record = self._copy(spec.name)
            if new_token:
                record.sealed_token, record.token_digest = self._new_token(spec.name)
        elif len(self.names()) >= MOST_SERVICES:
            raise LimitExceeded(f"A cluster holds at most {MOST_SERVICES} services; delete one first.")
        else:
            record = Record(spec.name, user, now, *self._new_token(spec.name))
            if service:  # its namesake's replicas are still draining
                record.versions = service.record.versions
                record.slots = {
                    id: replace(slot, retired_at=slot.retired_at or now)
                    for id, slot in service.record.slots.items()
                }
        if same := None if force else self._same_version(record, spec, submitter):
            same.spec = spec
            record.trial = record.trial if same is record.trial else None
            _keep_within_bounds(record)
        else:
            record.versions += 1
            record.trial = Version(record.versions, spec, user, submitter, deployed_at=now)
        service = service or Deployment(self._scheduler, record, now)
        service.change(record, now)
        self._services[spec.name] = service
        service.announce("deployed", record.trial or record.current)
        await self._routed_now()
        return self._view(service)

    async def scale(
        self, name: str, min_scale: int | None, max_scale: int | None, sleep: bool
    ) -> ServiceView:
        record = self._copy(name)
        if record.current.failure:
            raise Conflict(f"The service {name} has no version that works; deploy one first.")
        for version in filter(None, (record.serving, record.candidate)):
            version.spec = version.spec.rescaled(min_scale, max_scale)
        if sleep:
            record.desired, record.settling = 0, False
        _keep_within_bounds(record)
        self._find(name).change(record, time.time())
        await self._routed_now()
        return self.show(name)

    async def delete(self, name: str) -> None:
        service = self._find(name)
        service.change(replace(self._copy(name), deleted=True), time.time())
        service.announce("deleted", service.record.current, "on request")
        await self._routed_now()

    def _find(self, name: str) -> Deployment:
        service = self._services.get(name)
        if service is None or service.record.deleted:
            raise NotFound(f"There is no service {name[:100]!r}. `rayfleet service ls` lists them.")
        return service

    def _copy(self, name: str) -> Record:
        return Record.load(self._find(name).record.dump())

    def _new_token(self, name: str) -> tuple[str, str]:
        token = f"rfs_{secrets.token_hex(24)}"
        return self._runtime.secrets.seal(token, name), token_digest(token.encode())

    def _same_version(self, record: Record, spec: ServiceSpec, submitter: Submitter) -> Version | None:
        runs_in_folder = self._runtime.config.cloud == "local" and not (
            spec.code or spec.image or spec.workdir
        )
        for version in filter(None, (record.candidate, record.serving)):
            moved = runs_in_folder and version.submitter.folder != submitter.folder
            if version.spec.same_replicas(spec) and not moved:
                return version
        return None

    async def _routed_now(self) -> None:
        """So that an address works, or stops working, by the time the user hears of it."""
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ROUTED_WITHIN), self._passed:
                for _ in range(2):  # one may have begun before the change
                    await self._passed.wait()
                    self._wake.set()

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            if self._services:
                with self._tolerating("the gateway"):
                    await self._pass()
            else:
                self._in_touch.clear()
            self._caught_up.set()
            async with self._passed:
                self._passed.notify_all()
            await happened(self._wake, _TICK_SECONDS)

    async def _pass(self) -> None:
        began = time.thread_time()
        for name, service in self._services.items():
            with self._tolerating(f"the replicas of {name}"):
                service.observe(time.time())
        routes, worked = self._routes(), time.thread_time() - began
        reports = await self._sync(routes)
        began = time.thread_time()
        for name, service in list(self._services.items()):
            if reports is None or name in reports or service.record.deleted:
                with self._tolerating(name):
                    service.reconcile(
                        None if reports is None else reports.get(name, _NO_TRAFFIC), time.time()
                    )
                    if service.record.deleted and not service.record.slots and name not in self._routed:
                        self._shelf.delete(name)
                        del self._services[name]
        if reports is not None and self._routes() != routes:
            self._wake.set()
        # However often it is woken, it leaves most of the loop to the scheduler.
        await asyncio.sleep(min(3 * (worked + time.thread_time() - began), _TICK_SECONDS))

    def _routes(self) -> Routes:
        services = {name: self._services[name].route() for name in self.names()}
        tokens = {digest: role != "read-only" for digest, role in self._runtime.tokens.roles().items()}
        return Routes(services, tokens, self._address.listener if services else None)

    async def _sync(self, routes: Routes) -> dict[str, Traffic] | None:
        self._routed |= routes.services.keys()
        try:
            reports = await self._gateway.sync(routes, self._load_after)
        except Unavailable as error:
            self._gateway_problem = str(error)
            self._in_touch.clear()
            return None
        self._routed, self._gateway_problem = set(routes.services), None
        self._in_touch.set()
        self._load_after = max([self._load_after, *(r.load[-1].at for r in reports.values() if r.load)])
        return reports

    async def _hear_gateway(self) -> None:
        while await self._in_touch.wait():
            try:
                if await self._gateway.news(10):
                    self._wake.set()
            except Unavailable:
                self._in_touch.clear()

    async def _hear_scheduler(self) -> None:
        while True:
            await self._runtime.changed(None, 60)
            if any(service.awaits_a_launch for service in self._services.values()):
                self._wake.set()

    @contextlib.contextmanager
    def _tolerating(self, subject: str) -> Iterator[None]:
        """One service's trouble, such as a full disk, stops neither the others nor the next pass."""
        try:
            yield
            self._complaints.pop(subject, None)
        except Exception as error:
            if self._complaints.get(subject) != repr(error):
                logger.exception("Services will try again with %s", subject)
            self._complaints[subject] = repr(error)


def _keep_within_bounds(record: Record) -> None:
    if record.serving:
        settings = record.serving.spec.autoscaling
        record.desired = min(max(record.desired, settings.fewest), settings.most)
