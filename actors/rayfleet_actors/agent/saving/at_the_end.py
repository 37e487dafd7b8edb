"""Saves an ended attempt's outputs, and keeps them on the node for as long as the head cannot take them."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from rayfleet.errors import Conflict, FleetError, NoRoom
from rayfleet.specs.units import counted
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.repository import Repository
from rayfleet.storage.scanning import Found, Scan, joined
from rayfleet.storage.snapshots import LINKED_TOP
from rayfleet_actors.agent.saving import interrupted, unasked
from rayfleet_actors.agent.saving.capture import Capture
from rayfleet_actors.agent.saving.interrupted import End, Verdict
from rayfleet_actors.agent.saving.listing import inner, is_empty, is_within, list_outputs, only, unmatched
from rayfleet_actors.agent.saving.quiet import Watcher
from rayfleet_actors.agent.saving.sending import Draft, GivenUp, Sender
from rayfleet_actors.agent.saving.wording import cause_of, named
from rayfleet_actors.agent.supervisor.clocks import stamp
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.patterns import SET_ASIDE
from rayfleet_actors.waiting import first_of

_log = logging.getLogger(__name__)
FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 30.0
_LEAST_STEP = 10.0
_AS_BEFORE = "so its outputs stay as they were last saved"


class Saved(NamedTuple):
    """What came of the last save."""

    is_incomplete: bool = False  # the attempt's last state is not on the head
    failure: str | None = None  # why it was given up, which no success may hide
    was_torn: bool = False  # something was half written


class _Plan(NamedTuple):
    draft: Draft | None
    notices: list[str]  # true once the draft is saved
    goes_back: bool = False  # to the last snapshot
    has_unreadable: bool = False
    was_torn: bool = False


def _is_a_result(found: Found) -> bool:
    """A link within the workspace is none, as it keeps nothing of what it leads to."""
    leads_elsewhere = found.target.startswith("/") and not is_within(found.target, LINKED_TOP)
    return found.kind == "file" or leads_elsewhere


class AtTheEnd:
    def __init__(
        self,
        sender: Sender,
        watcher: Watcher,
        keep_for: float,
        show_wait: Callable[[float | None, str | None], None],
    ) -> None:
        self._sender = sender
        self._watcher = watcher
        self._keep_for = keep_for
        self._show_wait = show_wait  # takes the deadline and the reason
        self._released = asyncio.Event()
        self._released_by = ""

    def release(self, by: str) -> None:
        """Have outputs that cannot be saved given up. They are still tried once."""
        self._released_by = self._released_by or by
        self._released.set()

    async def save(self, end: End) -> Saved:
        sender = self._sender
        folders = sender.folders
        has_work = folders.work is not None and not is_empty(folders.work)
        if folders.are_bare and not (has_work or sender.has_earlier):
            return Saved()
        if end.at is None and not os.path.isdir(folders.outputs):
            sender.job.notice("its folders were gone from the node, so its last outputs were not saved")
            return Saved(is_incomplete=True)
        await sender.recall()
        try:
            return await self._keep_trying(end)
        finally:
            self._show_wait(None, None)

    async def _keep_trying(self, end: End) -> Saved:
        pause = FIRST_RETRY_SECONDS
        saved, cause = await self._try(end)
        while saved is None:
            left = self._sender.state.unsaved_for()
            if cause and left is not None and left <= 0:
                return self._give_up(cause, "retention.unsaved had passed")
            trying = self._try_after(min(pause, left) if left and left > 0 else pause, end)
            earlier_cause = cause
            saved, cause = await first_of(trying, self._until_released())
            if saved is None and self._released.is_set():
                return self._give_up(cause or earlier_cause or "the head did not answer", self._released_by)
            pause = min(pause * 2, _LONGEST_RETRY_SECONDS)
        return saved

    async def _until_released(self) -> tuple[None, None]:
        await self._released.wait()
        return None, None

    async def _try_after(self, seconds: float, end: End) -> tuple[Saved | None, str | None]:
        await asyncio.sleep(seconds)
        return await self._try(end)

    async def _try(self, end: End) -> tuple[Saved | None, str | None]:
        """Give what came of a save, or else why it was refused. A scheduler that is away refuses nothing."""
        began = time.monotonic()
        try:
            plan = await on_own_thread(lambda _: self._plan(end))
            return await self._carry_out(plan), None
        except GivenUp as error:
            return self._give_up(cause_of(error), "the scheduler had given the attempt up"), None
        except Exception as error:
            if not isinstance(error, FleetError | OSError):
                _log.exception("The outputs of %s could not be saved", self._sender.job.name)
            # Nobody would hear of a deadline, so none begins or ends.
            if self._sender.uplink.was_only_away(error, began):
                return None, None
            self._begin_waiting(error)
            return None, cause_of(error)

    async def _carry_out(self, plan: _Plan) -> Saved:
        if plan.draft:
            with closing(Capture()) as capture:
                try:
                    await self._sender.send(plan.draft, capture)
                except Conflict:
                    # The snapshot to go back to is gone only if a later one has replaced it, as when an
                    # earlier agent got this far. Otherwise a part of the upload was collected meanwhile.
                    if not plan.goes_back:
                        await self._sender.send(plan.draft, capture)
        for notice in plan.notices:
            self._sender.job.notice(notice)
        return Saved(is_incomplete=plan.goes_back or plan.has_unreadable, was_torn=plan.was_torn)

    def _begin_waiting(self, error: Exception) -> None:
        state = self._sender.state
        left = state.unsaved_for()
        left = self._keep_for if left is None else left
        deadline = time.time() + left
        if state.unsaved_until and abs(deadline - state.unsaved_until) < _LEAST_STEP:
            deadline = state.unsaved_until  # what people were told changes only if the clock was set
        until = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(min(deadline, 2**35)))
        fix = "there is room" if isinstance(error, NoRoom) else "that is mended"
        action = self._sender.job.launch.key.action
        reason = (
            f"its outputs cannot be saved: {cause_of(error)}. They stay on its node, and are saved "
            f"once {fix}. They are given up at {until}, or by "
            f"`rayfleet stop --discard-outputs {action}`"
        )
        until_stamp = stamp(time.monotonic() + left)
        self._sender.note(unsaved_until=deadline, unsaved_stamp=until_stamp, unsaved_reason=reason)
        self._show_wait(deadline, reason)

    def _give_up(self, cause: str, by: str) -> Saved:
        failure = f"its outputs could not be saved ({cause}), and were given up as {by}"
        self._sender.job.notice(failure)
        return Saved(is_incomplete=True, failure=failure)

    def _plan(self, end: End) -> _Plan:
        """Decide what the last snapshot has. Blocks."""
        sender = self._sender
        listed = list_outputs(sender.folders)
        notices = [
            f"`outputs` names {pattern[:200]!r}, but nothing in its working folder matched that"
            for pattern in unmatched(sender.job.launch.spec.outputs, listed)[:5]
        ]
        if listed.unreadable:
            name = os.path.basename(listed.unreadable[0].source)
            notices.append(f"{len(listed.unreadable)} of its outputs could not be read, such as {name!r}")
        plan = self._with_unasked(listed, end, notices)
        return plan._replace(has_unreadable=bool(listed.unreadable))

    def _with_unasked(self, listed: Scan, end: End, notices: list[str]) -> _Plan:
        sender = self._sender
        job = sender.job
        taken_at = end.at or time.time()
        verdict = interrupted.judge(listed, sender.entries, end, self._watcher)
        began_at = job.facts.get("began_at")
        if began_at and job.owns_working_folder and not job.launch.replica:
            work, made = unasked.made_since(sender.folders, began_at)
            has_kept_some = verdict.torn or any(map(_is_a_result, listed.found))
            if made and not has_kept_some:
                rescued, notice = unasked.rescue(work, made, sender.state.rescued_at)
                notices.append(notice)
                if rescued.found:
                    links = only(listed, (found.path for found in listed.found if found.kind == "link"))
                    rescued = joined([links, rescued])
                    return _Plan(Draft(rescued, taken_at, self._earlier_unasked, True, unasked=True), notices)
            elif made and sender.state.rescued_at:
                spared, notice = unasked.spare(made, sender.state.rescued_at)
                notices.append(notice)
                verdict = replace(verdict, aside=[*verdict.aside, *spared])
            elif left := unasked.left_behind(made):
                notices.append(left)
        if verdict.torn:
            return self._without_torn(verdict, taken_at, notices)._replace(was_torn=True)
        is_nothing = not sender.has_earlier and sender.is_saved(listed)
        kept = joined([verdict.kept, Scan(interrupted.moved_aside(verdict.aside))])
        return _Plan(None if is_nothing else Draft(kept, taken_at, final=True), notices)

    def _earlier_unasked(self, repository: Repository) -> Manifest:
        """An earlier attempt's files were not restored, so this one's must not simply take their place."""
        given = self._sender.job.launch.snapshot
        if given and given.unasked and repository.find(given.tree):
            return read_manifest(repository, given.tree)
        return Manifest((), {})

    def _without_torn(self, verdict: Verdict, taken_at: float, notices: list[str]) -> _Plan:
        assert verdict.torn
        sender = self._sender
        saved = sender.saved
        cause = f"it ended while it wrote {named(verdict.torn)}"
        if saved is None and sender.state.taken_at:
            return _Plan(None, [*notices, f"{cause}, {_AS_BEFORE}"], goes_back=True)
        aside = interrupted.moved_aside(verdict.aside)
        where = (
            f"{counted(len(verdict.aside), 'file')} went to {inner(SET_ASIDE)}/, "
            "which `rayfleet get` fetches until a later attempt saves"
        )
        if verdict.goes_back and saved:
            earlier = saved.manifest.with_entries(sender.entries.values())
            draft = Draft(Scan(aside), sender.state.taken_at or taken_at, lambda _: earlier, final=True)
            return _Plan(draft, [*notices, f"{cause}, {_AS_BEFORE}; {where}"], goes_back=True)
        kept = joined([verdict.kept, Scan(aside)])
        notice = f"{cause}, which a retry will not find; {where}"
        return _Plan(Draft(kept, taken_at, final=True), [*notices, notice])
