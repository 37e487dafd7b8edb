"""What must happen before machines are ended: by `down`, or by an `up` that replaces the head."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import CATALOG_KEY
from rayfleet_provider import notices, tags
from rayfleet_provider.cloud import Cloud, Config, Instance, State
from rayfleet_provider.errors import CloudError, Unreachable, UnreadableRecord
from rayfleet_provider.setup import backups, head, saving
from rayfleet_provider.setup.bucket_copy import BucketCopy
from rayfleet_provider.setup.stopping import NoScheduler, Stopper

FORCE_VARIABLE = "RAYFLEET_FORCE_DOWN"
_HOW_TO_FORCE = f"`rayfleet down --force` (or {FORCE_VARIABLE}=1 with `ray down`)"
_PAID_FOR = (State.PENDING, State.RUNNING)


class Ending:
    """Each `before_` method raises FleetError, with the whole message for the user, if no machine may end."""

    def __init__(self, cloud: Cloud, source: Config) -> None:
        self._cloud = cloud
        self._source = source
        self._name = cloud.cluster_name
        self._force = os.environ.get(FORCE_VARIABLE) == "1"
        self._copy = BucketCopy(self._name, cloud.provider)
        self._unchanged: dict[str, list[backups.Backup]] = {}  # by the head that has not moved on from them

    def before_down(self, machines: Sequence[Instance]) -> None:
        heads = [each for each in machines if _is_head(each)]
        if len(heads) > 1:
            heads.sort(key=self._is_in_charge)  # so that its backup comes last, and stays
        if heads:
            head.remember_file(self._name, self._source)  # a teammate's `get` finds the bucket by it
        for each in heads:
            try:
                self._save(each, machines, final=True)
            except UnreadableRecord:  # the store itself is sound, so it is not given up
                raise
            except (FleetError, OSError) as error:
                self._do_without(each, error, machines)
        if not heads:
            self._do_without_a_head(machines)
        notices.Progress().show("Ending the machines")

    def before_replacing(self, old: Instance) -> None:
        try:
            self._save(old, [], final=False)
        except UnreadableRecord:
            raise
        except (FleetError, OSError) as error:
            raise FleetError(
                f"Could not save the head: {_sentence(error)}\nThe head was kept, and is still paid for. "
                f"Try again, or give up its queue and history with {_HOW_TO_FORCE}."
            ) from None

    def before_ending_workers(self, machines: Sequence[Instance]) -> None:
        """Drain all workers for `ray down --workers-only`. The head goes on, and requeues their actions."""
        workers = _running_workers(machines)
        heads = [each for each in machines if _is_head(each) and each.state is State.RUNNING]
        try:
            for each in heads if workers else ():
                self._drain(each, workers)
        except FleetError as error:
            if not self._force:
                raise FleetError(
                    f"Could not save the workers' actions: {_sentence(error)}\n{self._bill(machines)}\n"
                    f"To end the workers anyway, and lose what is not saved, set {FORCE_VARIABLE}=1."
                ) from None
            notices.warn(f"Forced to go on, so what actions have not yet saved is lost: {error}")

    def after_ending(self, ended: Collection[str]) -> None:
        for id in self._unchanged.keys() & set(ended):
            for backup in self._unchanged.pop(id):
                backup.note_unchanged_by(id)

    def after_down(self) -> None:
        """Finish once no head is left, so that the next `up` runs nothing again."""
        backups.retire_handover(self._name)
        self._copy.mark_from_here()

    def _is_in_charge(self, instance: Instance) -> bool:
        with suppress(CloudError):
            if instance.state is State.RUNNING and (facts := self._describe(instance)):
                return not facts.replaced
        return False

    def _drain(self, instance: Instance, workers: Collection[str]) -> None:
        shell = self._cloud.shell(instance)
        try:
            Stopper(shell).delete_nodes(workers)
        except NoScheduler as error:
            if facts := saving.describe(shell):
                saving.check_that_none_runs(facts, error)

    def _save(self, instance: Instance, machines: Sequence[Instance], *, final: bool) -> None:
        was_set_up = tags.RUNTIME_CONFIG in instance.tags
        try:
            facts = self._describe(instance)
        except CloudError:
            if was_set_up:
                raise
            return  # no `up` has ever finished on it, so nobody was given the way to it
        shell = self._cloud.shell(instance)
        if facts is None:
            self._unchanged[instance.id] = [] if was_set_up else backups.existing(self._name)
        else:
            work = saving.Saving(self._name, shell, facts, final=final, force=self._force and final)
            self._unchanged[instance.id] = [work.run(_running_workers(machines))]
        self._stop_ray(instance)
        if facts and final and not (facts.first_release or facts.replaced):
            self._copy.mark_from(shell, backups.history(self._name).saved_at)

    def _describe(self, instance: Instance) -> saving.Facts | None:
        if instance.state is State.DEAD:
            notices.warn(f"The head {instance.id} was lost with its disk, so nothing of it can be saved.")
            return None
        if instance.state is not State.RUNNING:
            raise Unreachable(
                f"{instance.id} is {instance.state.value}. Start it again, then run `rayfleet up`"
            )
        return saving.describe(self._cloud.shell(instance))

    def _stop_ray(self, instance: Instance) -> None:
        """Keep its autoscaler from replacing the workers that are about to end."""
        if instance.state is State.RUNNING:
            with suppress(CloudError):
                self._cloud.shell(instance).run("ray stop")

    def _do_without(self, instance: Instance, error: Exception, machines: Sequence[Instance]) -> None:
        """Let `down` go on although a head was not saved, if the bucket has it all or the user insists."""
        is_out_of_reach = isinstance(error, Unreachable)
        copied = self._copy.fetch() if is_out_of_reach or self._force else None
        if is_out_of_reach and copied and copied.is_complete and not _running_workers(machines):
            notices.note(
                f"The head was not saved ({error}), but nothing ran, and the bucket has its copy of "
                f"{copied.age} ago."
            )
        elif self._force:
            notices.warn(f"The head was not saved: {_sentence(error)}")
            notices.warn(f"Forced to go on, which loses {self._loss()}.")
        else:
            raise FleetError(
                f"Could not save the head: {_sentence(error)}\nThe head was kept. Actions that were stopped "
                f"stay stopped. {self._bill(machines)}\nMend this and run `down` again. Or end the cluster "
                f"anyway with {_HOW_TO_FORCE}, which loses {self._loss()}."
            ) from None
        if not is_out_of_reach:
            self._stop_ray(instance)

    def _do_without_a_head(self, machines: Sequence[Instance]) -> None:
        copied = self._copy.fetch()
        if not _running_workers(machines):
            return
        if copied and copied.placed and not self._force:
            raise FleetError(
                f"The head is gone, and its workers may still run actions ({copied.placed}). "
                f"{self._bill(machines)}\nRun `rayfleet up`, which takes them over, and then `down`. Or end "
                f"them with {_HOW_TO_FORCE}, which loses what they have not yet saved."
            )
        notices.warn("The head is gone, so whatever its workers' actions have not yet saved is lost.")

    def _loss(self) -> str:
        if self._copy.is_used:
            return "whatever has not reached the bucket, such as the latest outputs of running actions"
        older = backups.existing(self._name)
        since = f"since the backup of {older[0].age} ago" if older else "(this machine has no backup)"
        return f"the history, logs and outputs that the head has kept {since}"

    def _bill(self, machines: Sequence[Instance]) -> str:
        """Say what still costs money."""
        running = [each for each in machines if each.state in _PAID_FOR]
        workers = sum(not _is_head(each) for each in running)
        parts = ["the head"] * (workers < len(running))
        parts += [f"{workers} worker{'s' * (workers > 1)}"] * bool(workers)
        if len(running) < len(machines):
            parts.append("the disks of stopped machines")
        catalog = self._cloud.provider.get(CATALOG_KEY, {})
        hourly = sum(catalog.get(each.tags.get(tags.TYPE), {}).get("price") or 0 for each in running)
        price = f" (${hourly:.2f} an hour at known prices)" if hourly else ""
        opening = "Still costing money" if self._cloud.rented else "Still in use"
        return f"{opening}: {', '.join(parts)}{price}."


def _is_head(instance: Instance) -> bool:
    return instance.tags.get(tags.KIND) == tags.HEAD


def _running_workers(machines: Sequence[Instance]) -> list[str]:
    return [each.id for each in machines if not _is_head(each) and each.state is State.RUNNING]


def _sentence(error: Exception) -> str:
    return f"{str(error).rstrip('.')}."
