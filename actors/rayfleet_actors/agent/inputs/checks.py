"""Finds out whether a cached input is as it was fetched. Modes do not stop root from writing to one."""

import os
from collections.abc import Callable

from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.inputs.entries import Entry, Facts
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread


class Checks:
    """Remembers a large entry's check for as long as no process has had an input.

    Any input counts, as the versions of one share their files.
    """

    def __init__(self, live_jobs: Callable[[], list[Job]]) -> None:
        self._live_jobs = live_jobs
        self._passed: set[tuple[Entry, str]] = set()

    def forget(self) -> None:
        """Note that a process is about to start with inputs."""
        self._passed = set()

    async def is_intact(self, job: Job, entry: Entry, facts: Facts, tree: str) -> bool:
        """Check an entry's content, or a tree of hard links to it, for a job that is not running."""
        if (entry, facts.fingerprint) in self._passed and os.path.exists(tree):
            return True
        return await self.examine(job, entry, facts, tree)

    async def examine(self, job: Job, entry: Entry, facts: Facts, tree: str) -> bool:
        """Look at the files, whatever is remembered."""
        passed = self._passed  # which `forget` may replace meanwhile
        is_alone = not any(_could_write(other) for other in self._live_jobs() if other is not job)
        is_intact = await on_own_thread(lambda _: trees.fingerprint(tree)) == facts.fingerprint
        if is_intact and is_alone and facts.is_large:
            passed.add((entry, facts.fingerprint))
        return is_intact


def _could_write(job: Job) -> bool:
    return job.launch.spec.image is None and bool(job.launch.spec.inputs)
