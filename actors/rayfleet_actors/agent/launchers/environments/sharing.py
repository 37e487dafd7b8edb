"""Fetches an environment that another node has built, or builds it and stores it for the others.

Storage is only a cache here: whatever goes wrong with it, the node builds for itself.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rayfleet.errors import Conflict, FleetError, InvalidInput, NotFound
from rayfleet.specs.units import format_bytes
from rayfleet.storage.downloading import Damaged, download, read_manifest
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Scan
from rayfleet.storage.transfers import Progress
from rayfleet.storage.uploading import commit_tree, upload
from rayfleet_actors.agent.launchers.environments.secrets import file_with_secret, forms_of_secrets
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.transfers import patiently, transfer
from rayfleet_actors.protocol.environments import CLAIM_SECONDS, EnvironmentClaim, EnvironmentOffer
from rayfleet_actors.protocol.masking import masked
from rayfleet_actors.protocol.messages import AgentConfig, Head
from rayfleet_actors.waiting import cancel_all

_log = logging.getLogger(__name__)
PATIENCE = 30.0  # with a head or a bucket that is away
ASK_SECONDS = 0.5  # while another node builds
_MOST_UPLOAD_SECONDS = 1800.0  # since the node is kept meanwhile
RENEW_SECONDS = 3600.0
_SAY_SECONDS = 1.0


class Parcel(NamedTuple):
    """An environment that is ready to be stored."""

    files: Callable[[], AbstractAsyncContextManager[Scan]]
    is_compiled: bool  # then it may depend on the node's cards, processor and libraries
    is_intact: Callable[[], bool] = lambda: True  # whether it is still as it was built; blocks
    on_stored: Callable[[str], None] = lambda tree: None


class Sharing:
    def __init__(self, config: AgentConfig, head: Head, live_jobs: Callable[[], list[Job]]) -> None:
        self._config = config
        self._head = head
        self._live_jobs = live_jobs
        self._tasks: set[asyncio.Task[None]] = set()
        self._uploads: set[asyncio.Task[None]] = set()

    @property
    def is_uploading(self) -> bool:
        return bool(self._uploads)

    def start(self) -> None:
        self.spawn(self._keep_those_in_use())

    async def _keep_those_in_use(self) -> None:
        """An action may run for weeks, and its next worker is still to get its versions."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            # Not one that is starting, whose turn to build would be given back.
            running = {job.facts.get("environment") for job in self._live_jobs() if "began_at" in job.facts}
            for claim in (self._claim(key) for key in running if key):
                if (await self._ask(claim)).may_build and not self.is_uploading:
                    await self._release(claim, for_all=False)

    async def close(self) -> None:
        await cancel_all(self._tasks)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def fetch(self, job: Job, key: str, folder: Path) -> str | None:
        """Fill a folder with the stored environment, and give its tree.

        With None it is for this node to build, and the folder may have been left half full.
        """
        claim = self._claim(key)
        while not (offer := await self._ask(claim)).may_build:
            if offer.tree is None:
                job.say("waiting for another node to install its requirements")
                await asyncio.sleep(ASK_SECONDS)
                continue
            try:
                await self._download(job, offer.tree, folder)
            except FleetError as error:
                _log.warning("The stored environment %s cannot be fetched: %s", key, error)
                if isinstance(error, NotFound | Damaged | InvalidInput):
                    with suppress(FleetError):
                        await self._head.forget_environment(offer.tree)
                return None
            return offer.tree
        return None

    async def build(self, job: Job, key: str, make: Callable[[], Awaitable[Parcel | None]]) -> None:
        """Keep other nodes waiting while this one builds, and store the result once the action can start."""
        claim = self._claim(key)
        holding = self.spawn(self._hold(claim))
        try:
            parcel = await make()
        except BaseException as error:
            holding.cancel()
            # After a failure the others try at once, or each would wait for the one before it to fail.
            self.spawn(self._release(claim, for_all=isinstance(error, Exception)))
            raise
        self._begin_upload(job, claim, parcel, holding)

    async def offer_again(self, job: Job, key: str, parcel: Parcel | None) -> str | None:
        """Store an environment that the node has, if the fleet has none. Gives the fleet's tree."""
        claim = self._claim(key)
        with suppress(FleetError):
            offer = await self._head.claim_environment(claim)
            if offer.may_build:  # without a parcel, that gives the turn back
                self._begin_upload(job, claim, parcel, self.spawn(self._hold(claim)))
            return offer.tree
        return None

    def _claim(self, key: str) -> EnvironmentClaim:
        return EnvironmentClaim(key, self._config.node_id, self._config.node_type.name)

    async def _ask(self, claim: EnvironmentClaim) -> EnvironmentOffer:
        try:
            return await patiently(partial(self._head.claim_environment, claim), PATIENCE)
        except FleetError:
            return EnvironmentOffer(may_build=True)

    async def _hold(self, claim: EnvironmentClaim) -> None:
        """Repeat the claim, which also tells a scheduler that has restarted."""
        while True:
            await asyncio.sleep(CLAIM_SECONDS / 6)
            with suppress(FleetError):
                await self._head.claim_environment(claim)

    async def _release(self, claim: EnvironmentClaim, for_all: bool) -> None:
        with suppress(FleetError):
            await self._head.release_environment(claim, for_all)

    async def _download(self, job: Job, tree: str, folder: Path) -> None:
        progress = [Progress(0, 0, 0)]

        def note(news: Progress) -> None:
            progress[0] = news

        def fill(source: Repository, cancelled: threading.Event) -> None:
            manifest = read_manifest(source, tree)
            # Bytecode is valid only while its source keeps its time.
            download(manifest, source, folder, keep_times=True, progress=note, cancelled=cancelled.is_set)

        async def tell() -> None:
            while True:
                await asyncio.sleep(_SAY_SECONDS)
                done, total, _ = progress[0]
                job.say(f"fetching its environment: {format_bytes(done)} of {format_bytes(total)}")

        job.say("fetching its environment")
        telling = asyncio.create_task(tell())
        try:
            await transfer(self._head, fill, patience=PATIENCE)
        finally:
            telling.cancel()

    def _begin_upload(
        self, job: Job, claim: EnvironmentClaim, parcel: Parcel | None, holding: "asyncio.Task[None]"
    ) -> None:
        async def share() -> None:
            tree = None
            try:
                tree = await self._try_to_store(job, claim, parcel) if parcel else None
            finally:
                holding.cancel()
            if parcel and tree:
                parcel.on_stored(tree)
            else:
                await self._release(claim, for_all=True)

        task = self.spawn(share())
        self._uploads.add(task)
        task.add_done_callback(self._uploads.discard)

    async def _try_to_store(self, job: Job, claim: EnvironmentClaim, parcel: Parcel) -> str | None:
        try:
            async with asyncio.timeout(_MOST_UPLOAD_SECONDS):
                if (await self._ask(claim)).tree:  # another node was quicker
                    return None
                async with parcel.files() as files:
                    return await self._store(job, claim, parcel, files)
        except (FleetError, OSError) as error:
            cause = masked(str(error), job.launch.secrets.values()) or "its upload took too long"
            _log.warning("The environment of %s is not shared: %s", job.name, cause)
            if any(job is each for each in self._live_jobs()):
                job.notice(f"its environment is not shared with other nodes: {cause}")
            return None

    async def _store(self, job: Job, claim: EnvironmentClaim, parcel: Parcel, files: Scan) -> str:
        paths = [found.source for found in files.found if found.kind == "file"]
        if path := await on_own_thread(partial(file_with_secret, paths, forms_of_secrets(job))):
            raise Conflict(f"a secret's value is in its file {Path(path).name}")
        await patiently(partial(self._head.make_room_for_environment, files.size), PATIENCE)

        def send(repository: Repository, cancelled: threading.Event) -> str:
            _check(parcel)
            manifest = upload(files, repository, keep_times=True, commit=False, cancelled=cancelled.is_set)
            _check(parcel)
            commit_tree(manifest, repository)
            return manifest.tree

        tree = await transfer(self._head, send, patience=PATIENCE, is_environment=True)
        await patiently(partial(self._head.keep_environment, claim, tree, parcel.is_compiled), PATIENCE)
        return tree


def _check(parcel: Parcel) -> None:
    if not parcel.is_intact():
        raise Conflict("an action has changed it")
