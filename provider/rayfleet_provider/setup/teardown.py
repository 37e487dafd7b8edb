"""What must happen when `ray down` asks for its machines, which is the provider's last chance."""

from collections.abc import Callable

from rayfleet.formats import connection
from rayfleet_provider import tags
from rayfleet_provider.cloud import Cloud, Instance, State
from rayfleet_provider.setup import head
from rayfleet_provider.setup.ending import Ending


class Teardown:
    """`ray down` asks again and again until no machine is left, and each step here is taken once."""

    def __init__(self, cloud: Cloud, ending: Ending | None) -> None:
        self._cloud = cloud
        self._ending = ending  # only the user's commands have one
        self._doomed: set[str] | None = None  # the machines that there were once `ray down` could go ahead

    def wind_up(self, machines: list[Instance]) -> None:
        """Do what needs the head now, since Ray stops its container before terminating it."""
        cloud = self._cloud
        heads = [each for each in machines if each.tags.get(tags.KIND) == tags.HEAD]
        if self._doomed is None:
            if self._ending:
                self._ending.before_down(machines)
            self._doomed = {each.id for each in machines}
            shells = [cloud.shell(each) for each in heads if each.state is State.RUNNING]
            head.empty_pool(cloud.cluster_name, cloud.provider, shells)
        if not heads:
            connection.forget(cloud.cluster_name)
            if self._ending:
                self._ending.after_down()

    def drained(self, machines: list[Instance], list_again: Callable[[], list[Instance]]) -> list[Instance]:
        """Drain the workers of a head that lives on. Those that it rents meanwhile are spared."""
        if self._ending is None:
            return machines
        if self._doomed is None:
            self._ending.before_ending_workers(machines)
            self._doomed = {each.id for each in machines}
            machines = list_again()
        return [each for each in machines if each.id in self._doomed]
