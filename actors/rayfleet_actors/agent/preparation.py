"""Fills an attempt's workspace with its code, its inputs and its earlier outputs."""

import asyncio
import logging
import threading
from collections.abc import Callable

from rayfleet.errors import FleetError
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.repository import Source
from rayfleet.storage.snapshots import Snapshot
from rayfleet.storage.transfers import Progress
from rayfleet_actors.agent import moving_in
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.inputs.cache import InputCache
from rayfleet_actors.agent.inputs.checks import Checks
from rayfleet_actors.agent.inputs.lending import Lender
from rayfleet_actors.agent.inputs.meter import showing_progress
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.launcher import Job, Launcher
from rayfleet_actors.agent.launchers.process import needs_work_folder
from rayfleet_actors.agent.ray_cluster.clusters import RayClusters
from rayfleet_actors.agent.workspace import places, restoring
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.agent.workspace.transfers import transfer
from rayfleet_actors.agent.workspace.uploaded_code import fetch_code
from rayfleet_actors.agent.workspace.workspaces import Workspaces
from rayfleet_actors.protocol.messages import AgentConfig, Head

_log = logging.getLogger(__name__)


class Preparation:
    def __init__(
        self,
        config: AgentConfig,
        head: Head,
        workspaces: Workspaces,
        cache: Cache,
        live_jobs: Callable[[], list[Job]],
    ) -> None:
        self._config = config
        self._head = head
        self._workspaces = workspaces
        self._cache = cache
        self.inputs = InputCache(workspaces, config.settings.disk_threshold, live_jobs)
        self._lender = Lender(self.inputs, head, Checks(live_jobs))
        self.environments = Environments(config, head, cache, live_jobs)
        self._ray = RayClusters(config, workspaces.state, live_jobs)

    async def start(self) -> None:
        await asyncio.to_thread(self._workspaces.measure)
        await asyncio.to_thread(self.inputs.load)
        await asyncio.to_thread(self.environments.for_processes.load)
        self.environments.sharing.start()

    async def close(self) -> None:
        await self._lender.close()
        await self.environments.sharing.close()
        self._workspaces.close()

    async def prepare(self, job: Job, launcher: Launcher) -> None:
        """Do all that comes before an attempt's start. This may be cancelled."""
        launch = job.launch
        if launch.inputs:  # a hard link cannot lead to another disk
            job.workspace = self._workspaces.new(job.name, self.inputs.choose_disk(launch.inputs))
        self._ray.make_way_for(job)
        await self._create_workspace(job)
        if launch.spec.code:
            await self._fetch_code(job, launch.spec.code)
        await launcher.choose_working_folder(job)
        if launch.inputs:
            await self._lender.lend(job, self._workspaces.disk_of(job.workspace))
        # Nobody vouched for files that were kept unasked, so only `resume_from` brings them back.
        if launch.snapshot and not (launch.snapshot.unasked and launch.snapshot.attempt):
            await self._restore(job, launch.snapshot)
        await launcher.prepare(job)
        await self._ray.prepare(job)

    async def finish(self, job: Job) -> None:
        """Take back what an attempt was lent, once its processes are gone and its outputs are saved."""
        try:
            await self._lender.take_back(job)
        except Exception:
            _log.exception("The inputs of %s could not be checked", job.name)
        self.environments.for_processes.take_back(job)
        await self._ray.finish(job)
        job.workspace.leave_place()

    async def _create_workspace(self, job: Job) -> None:
        if job.launch.spec.image:
            await job.workspace.create_for_container()
            moving_in.note_places(job, [places.IN_CONTAINER])
        else:
            with_work = needs_work_folder(job.launch, self._config)
            await job.workspace.create_for_process(self._workspaces.state, with_work)
            await moving_in.move_in(job, self._workspaces)

    async def _fetch_code(self, job: Job, code: str) -> None:
        job.say("fetching its code")
        try:
            if UPLOADED_CODE.fullmatch(code):
                await fetch_code(self._head, self._cache, code, job.workspace.work)
            else:
                # Imported late, as it loads an HTTP client.
                from rayfleet_actors.agent.urls.code import fetch_archive

                signer = self._config.settings.code_signer
                await fetch_archive(job.launch, job.workspace.work, signer, self._head)
        except (FleetError, OSError) as error:
            raise LaunchFailed(f"code: {error}") from None

    async def _restore(self, job: Job, snapshot: Snapshot) -> None:
        target = restoring.Target(
            outputs=job.workspace.outputs,
            working_folder=job.working_folder,
            workdir=job.facts["workdir"],
            inputs=[given.name for given in job.launch.inputs],
            places=job.places,
            within=job.links_stay_within,
        )
        done = 0

        def note(news: Progress) -> None:
            nonlocal done
            done = news.done
            promise.size = max(0, snapshot.size - done)

        def restore(source: Source, cancelled: threading.Event) -> None:
            manifest = read_manifest(source, snapshot.tree)
            restoring.restore(manifest, target, source, note, cancelled)
            job.restored = manifest

        try:
            async with (
                showing_progress(job, "restoring its outputs", lambda: (done, snapshot.size)),
                self.inputs.room_for(snapshot.size, self._workspaces.disk_of(job.workspace)) as promise,
            ):
                await transfer(self._head, restore)
        except (FleetError, OSError) as error:
            raise LaunchFailed(f"its outputs cannot be restored: {error}") from None
