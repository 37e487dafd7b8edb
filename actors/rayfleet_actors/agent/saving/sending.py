"""Turns listings into an attempt's snapshots, and knows the last one, even after the agent has restarted."""

import asyncio
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rayfleet.errors import FleetError, NotFound
from rayfleet.storage.manifests import Entry, Manifest
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Found, Scan
from rayfleet.storage.snapshots import LINKED_TOP, OUTPUT_DIR, WORKING_FOLDER, Snapshot
from rayfleet.storage.transfers import Progress
from rayfleet.storage.uploading import commit_tree, upload
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.saving.capture import Capture
from rayfleet_actors.agent.saving.listing import Folders, differs, is_within
from rayfleet_actors.agent.saving.state import State
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.layout import open_mode
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE
from rayfleet_actors.agent.workspace.places import folders_at
from rayfleet_actors.agent.workspace.transfers import is_silence, patiently, transfer
from rayfleet_actors.protocol.messages import Head

PATIENCE = 30.0  # with one call, before a save counts as failed
_LARGE_AT_ONCE = 3  # on a node, as each holds several pieces in memory
_LARGE_BYTES = 32 * 2**20
_SHOW_SECONDS = 1.0


class GivenUp(FleetError):
    """The scheduler knows no such attempt, so its outputs can never be saved."""


@dataclass(frozen=True)
class Uplink:
    """The way to the head, which a node's attempts share."""

    head: Head
    heard_for: Callable[[], float]  # how long the scheduler has been listening without a break
    large_saves: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_LARGE_AT_ONCE))

    def was_only_away(self, error: Exception, began: float) -> bool:
        """Whether what failed since this monotonic time may have failed only for want of a scheduler."""
        return is_silence(error) and self.heard_for() < time.monotonic() - began


@dataclass(frozen=True)
class Draft:
    """What a snapshot is to have."""

    listed: Scan
    taken_at: float
    over: Callable[[Repository], Manifest] | None = None  # gives entries to keep beneath the listed ones
    final: bool = False
    unasked: bool = False


class Sender:
    def __init__(
        self, job: Job, folder: str, uplink: Uplink, show: Callable[[Progress | None], None]
    ) -> None:
        self.job = job
        self.uplink = uplink
        self.state = State()
        self.saved: Remembered | None = None  # the last snapshot, unless that is unknown or was unasked
        self.entries: dict[str, Entry] = {}  # of the same, by path, but for what was set aside
        self._folder = folder
        self._show = show
        self._is_confirmed = False  # the head is known to have `saved` as the action's outputs

    @property
    def folders(self) -> Folders:
        state = self.state
        work = self.job.working_folder
        if work is None and state.working_folder is not None:  # its record cannot be read
            work = os.path.normpath(f"{self.job.workspace.work}/{state.working_folder}")
        spec = self.job.launch.spec
        patterns = state.patterns or spec.outputs
        inputs = state.inputs or list(spec.inputs)
        return Folders(self.job.workspace.outputs, work, patterns, inputs, _moves_into_snapshot(self.job))

    @property
    def has_earlier(self) -> bool:
        """Whether the head may have outputs of this action, which an empty folder must replace."""
        given = self.job.launch.snapshot
        return self.state.sequence > 0 or self.state.restored or bool(given and not given.unasked)

    def note(self, **changes: object) -> None:
        self.state = replace(self.state, **changes)  # type: ignore[arg-type]
        self.state.save(self._folder)

    def remember(self, manifest: Manifest, listed: Scan) -> None:
        """Note that the head has these files as this tree. Blocks."""
        self._adopt(Remembered.of(manifest, listed))
        self._is_confirmed = True
        assert self.saved
        try:
            self.saved.save(self._file)
        except OSError:
            with suppress(OSError):
                self._file.unlink()  # an older one would be taken for the last

    async def recall(self) -> None:
        """Read what an earlier agent remembered."""
        if self.saved is None and self._file.exists():
            await on_own_thread(lambda _: self._adopt(Remembered.load(self._file)))

    @property
    def _file(self) -> Path:
        return Path(self._folder, "saved")

    def _adopt(self, saved: Remembered | None) -> None:
        entries = saved.manifest.entries if saved else ()
        self.entries = {entry.path: entry for entry in entries if not is_within(entry.path, SET_ASIDE)}
        self.saved = saved

    def unsent(self, listed: Scan) -> list[Found]:
        files = (found for found in listed.found if found.kind == "file")
        return [found for found in files if not (self.saved and self.saved.is_unchanged(found))]

    def is_saved(self, listed: Scan) -> bool:
        """Whether the head has just this, or there is nothing that it should have."""
        paths = {found.path for found in listed.found} | {OUTPUT_DIR}
        if not self.has_earlier and self.job.launch.snapshot:  # bare folders do not replace unasked files
            return all(found.kind == "folder" for found in listed.found)
        if not self.has_earlier:
            return not any("/" in path for path in paths)
        if not self._is_confirmed or paths != self.entries.keys() | {OUTPUT_DIR}:
            return False
        inside = (found for found in listed.found if "/" in found.path)
        return not (self.unsent(listed) or any(differs(found, self.entries[found.path]) for found in inside))

    async def send(self, draft: Draft, capture: Capture) -> None:
        """Upload a snapshot, and return once it is the action's outputs."""
        size = sum(found.size for found in self.unsent(draft.listed))
        async with AsyncExitStack() as stack:
            if size > _LARGE_BYTES:
                await stack.enter_async_context(self.uplink.large_saves)
            work = partial(self._upload, draft, capture, stack.enter_context(self._showing()))
            manifest = await transfer(self.uplink.head, work, patience=PATIENCE)
        is_known = self._is_confirmed and self.saved and self.saved.manifest.tree == manifest.tree
        if draft.final or not is_known:
            await self._announce(manifest, draft)
        if self.state.unsaved_until is not None:
            self.note(unsaved_until=None, unsaved_stamp=None, unsaved_reason=None)
        if draft.unasked:
            self.note(rescued_at=self.state.rescued_at or time.time())
        if self._may_be_followed(draft):
            await on_own_thread(lambda _: self.remember(manifest, draft.listed))

    def _may_be_followed(self, draft: Draft) -> bool:
        """Whether a later save may build on this one, as that at the end of `keep_on_failure` does."""
        return not draft.final or (bool(self.job.launch.spec.keep_on_failure) and draft.over is None)

    def _upload(
        self,
        draft: Draft,
        capture: Capture,
        progress: Callable[[Progress], None],
        repository: Repository,
        cancelled: threading.Event,
    ) -> Manifest:
        manifest = upload(
            self._with_saved_modes(draft.listed) if self.job.launch.spec.image else draft.listed,
            repository,
            base=self.saved,
            keep_times=True,
            commit=draft.over is None,
            open_file=capture.open,
            progress=progress,
            cancelled=cancelled.is_set,
        )
        if draft.over:
            manifest = _laid_over(manifest, draft.over(repository))
            commit_tree(manifest, repository)
        return manifest

    def _with_saved_modes(self, listed: Scan) -> Scan:
        """Restored files were opened to a container's user. Their snapshots keep the modes that they had."""

        def as_saved(found: Found) -> Found:
            saved = self.entries.get(found.path)
            was_opened = saved and saved.kind == found.kind and found.mode == open_mode(saved.mode)
            return found._replace(mode=saved.mode) if saved and was_opened else found

        return replace(listed, found=list(map(as_saved, listed.found)))

    async def _announce(self, manifest: Manifest, draft: Draft) -> None:
        """Make a committed tree the action's outputs."""
        self._is_confirmed = False  # the head may take it, and its answer be lost
        # The clock keeps it rising even where a full disk has kept the last one from being noted.
        self.note(sequence=max(self.state.sequence + 1, int(time.time() * 1000)))
        key = self.job.launch.key
        summary = manifest.summary
        snapshot = Snapshot(
            summary.tree,
            summary.size,
            summary.files,
            key.number,
            draft.taken_at,
            self.state.sequence,
            draft.final,
            draft.unasked,
            self.job.places,
        )
        try:
            await patiently(partial(self.uplink.head.save_snapshot, key, snapshot), PATIENCE)
        except NotFound as error:
            raise GivenUp(str(error)) from None
        if self._may_be_followed(draft):
            self.note(taken_at=draft.taken_at)

    @contextmanager
    def _showing(self) -> Iterator[Callable[[Progress], None]]:
        """Show the progress of an upload that takes long. What this yields may be called on any thread."""
        latest: list[Progress] = []

        def take(progress: Progress) -> None:
            latest[:] = [progress]

        async def show() -> None:
            while True:
                await asyncio.sleep(_SHOW_SECONDS)
                if latest:
                    self._show(latest[0])

        showing = asyncio.create_task(show())
        try:
            yield take
        finally:
            showing.cancel()
            self._show(None)


def _moves_into_snapshot(job: Job) -> dict[str, str]:
    """Map each absolute path by which an attempt knows its two folders to that which stored links have."""
    at_places = list(map(folders_at, job.places))
    moves = {outputs: f"{LINKED_TOP}/{OUTPUT_DIR}" for outputs, _ in at_places}
    if job.working_folder_inside:
        workdirs = [job.working_folder_inside]
        if not job.launch.spec.image:  # a process may have resolved the links on the way to it
            workdirs += [posixpath.normpath(f"{work}/{job.facts['working_folder']}") for _, work in at_places]
        moves |= dict.fromkeys(workdirs, f"{LINKED_TOP}/{WORKING_FOLDER}")
    return moves


def _laid_over(top: Manifest, beneath: Manifest) -> Manifest:
    entries = {entry.path: entry for entry in top.entries}
    for entry in beneath.entries:
        parent = entries.get(posixpath.dirname(entry.path))
        if "/" not in entry.path or (parent and parent.kind == "folder"):
            entries.setdefault(entry.path, entry)
    return Manifest((), beneath.objects | top.objects).with_entries(entries.values())
