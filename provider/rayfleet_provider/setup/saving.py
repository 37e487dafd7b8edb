"""Saves one head that is about to be ended. If that fails, the head is left usable."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import FleetError
from rayfleet.formats.connection import cluster_folder
from rayfleet.specs.units import MIB
from rayfleet_provider import notices
from rayfleet_provider.errors import CloudError, Unreachable
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.setup import backups, head, steps, transfer
from rayfleet_provider.setup.stopping import NoScheduler, Stopper

_SLOW_TO_SAVE_BYTES = 1024 * MIB
_TICK_SECONDS = 1
_UNSEAL = 'rm -f "$RAYFLEET_STATE_DIR/head/fleet.db.sealed"'
_DESCRIBE = f"""
if [ ! -e {head.STORE} ]; then echo; echo null
elif python -P -c 'import importlib.util as u; exit(not u.find_spec("{steps.MODULE}"))'
then {steps.command("describe")}
else echo; echo '{{"size": 0, "placed": null, "first_release": true}}'
fi
"""


class Facts(NamedTuple):
    size: int  # of its backup, roughly; 0 if it is not known
    placed: int | None  # the attempts that its store has on nodes, if that is known
    first_release: bool
    replaced: bool  # by another head, through the bucket


def describe(shell: NodeShell) -> Facts | None:
    """Look at a head. None means that it has no store."""
    facts = steps.run_on(shell, _DESCRIBE)
    if facts is None:
        return None
    return Facts(facts["size"], facts["placed"], "first_release" in facts, facts.get("replaced", False))


def check_that_none_runs(facts: Facts, error: NoScheduler) -> None:
    """Raise unless actions can do without the scheduler, which alone can stop them and take their outputs."""
    if facts.placed:
        raise FleetError(
            f"{error}, so its running actions ({facts.placed}) cannot be stopped and saved. "
            "`rayfleet up` starts it again."
        )
    if facts.placed is None:
        notices.warn(f"Any action that still runs loses what it has not saved: {error}.")


class Saving:
    def __init__(self, name: str, shell: NodeShell, facts: Facts, *, final: bool, force: bool) -> None:
        self._name = name
        self._shell = shell
        self._facts = facts
        self._final = final
        self._force = force
        self._stopper = Stopper(shell)

    def run(self, workers: Collection[str]) -> backups.Backup:
        """Stop what must stop, and fetch the backup. The head is then sealed, and Ray still runs on it."""
        with transfer.draft_in(cluster_folder(self._name)) as draft:
            if not self._force:  # a forced `down` still lets actions save to a bucket
                transfer.check_room(draft.parent, self._facts.size)
            try:
                self._shell.run(_UNSEAL)  # after an `up` or a `down` that was cut short
                self._stop_actions(workers)
                digest = self._fetch(draft)
                return backups.keep(self._name, draft, digest, self._shell.instance.id, final=self._final)
            except BaseException as error:
                if not (self._force and isinstance(error, Exception)):
                    self._make_usable_again()
                raise

    def _stop_actions(self, workers: Collection[str]) -> None:
        try:
            self._ask_the_scheduler(workers)
        except FleetError as error:
            if not self._force or isinstance(error, Unreachable):
                raise
            notices.warn(f"Forced to go on, so what actions have not yet saved is lost: {error}")

    def _ask_the_scheduler(self, workers: Collection[str]) -> None:
        try:
            if not self._final:
                self._stopper.save_those_on(self._shell.instance.id)
                return
            self._stopper.stop_all()
            if workers and self._facts.size > _SLOW_TO_SAVE_BYTES:  # or they would be paid for meanwhile
                self._stopper.delete_nodes(workers)
                time.sleep(_TICK_SECONDS)  # a sealed scheduler passes no order on to the provider
        except NoScheduler as error:
            if self._final:
                check_that_none_runs(describe(self._shell) or self._facts, error)
            elif self._facts.placed != 0:  # a new head may be the very cure, and the workers' actions go on
                notices.warn(f"An action that runs on the head itself loses what it has not saved: {error}.")

    def _fetch(self, draft: Path) -> str:
        try:
            return transfer.fetch(
                self._shell, draft, final=self._final, first_release=self._facts.first_release
            )
        except CloudError as error:
            if not self._facts.first_release or isinstance(error, Unreachable):
                raise
            raise CloudError(
                f"{str(error).splitlines()[-1]}. This head's older rayfleet needs room for a second copy "
                "of all that it keeps; `rayfleet up --no-restart` upgrades it to one that needs none."
            ) from error

    def _make_usable_again(self) -> None:
        try:
            self._shell.run(_UNSEAL)
        except CloudError:
            notices.warn("The head may refuse all changes until `rayfleet up --no-restart` has reached it.")
            return
        with suppress(CloudError):  # it also lapses by itself
            self._stopper.reopen()
