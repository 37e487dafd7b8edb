"""FleetProvider: Ray's NodeProvider interface over any Cloud."""

import contextlib
import logging
import time
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType

from rayfleet.errors import NotFound
from rayfleet.formats import connection
from rayfleet.protocol.exchange import MachineOrders
from rayfleet.specs.cluster import shortage_memory
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.files import state_folder
from rayfleet_provider import _ray
from rayfleet_provider import tags as tag
from rayfleet_provider.autoscale.budget import Budget, LatestTerms, Terms
from rayfleet_provider.autoscale.clock import steady_time
from rayfleet_provider.autoscale.fence import Fence
from rayfleet_provider.autoscale.inventory import LIVE, Inventory
from rayfleet_provider.autoscale.launcher import Launcher
from rayfleet_provider.autoscale.upkeep import Upkeep
from rayfleet_provider.cloud import Cloud, Config, Instance, State, Tags
from rayfleet_provider.clouds import cloud_class
from rayfleet_provider.errors import CloudError, InstanceNotFound, Throttled, Unreachable
from rayfleet_provider.node.shell import ON_HEAD
from rayfleet_provider.setup import backups, cap, head, prepare, shipping, storage
from rayfleet_provider.setup.ending import Ending
from rayfleet_provider.setup.exits import exit_for, exiting_on_error
from rayfleet_provider.setup.runner import FleetRunner
from rayfleet_provider.setup.teardown import Teardown

logger = logging.getLogger(__name__)

_CACHED_FILE_LIFE = 86400
_EXISTING = [state for state in State if state is not State.ENDING]


class FleetProvider(_ray.NodeProvider):  # type: ignore[misc]
    """Gives Ray its nodes. It runs in `ray up`, `exec` and `down`, and in the head's autoscaler."""

    def __init__(
        self,
        provider_config: Config,
        cluster_name: str,
        *,
        cloud: Cloud | None = None,
        clock: Callable[[], float] = steady_time,
    ) -> None:
        """Whoever gives a `clock` also decides when things happen, so no thread watches the orders then."""
        super().__init__(provider_config, cluster_name)
        self.cloud = cloud or cloud_class(provider_config["cloud"])(provider_config, cluster_name)
        fence = Fence.of(self.cloud, state_folder()) if provider_config.get(ON_HEAD) else None
        if fence:
            self.cloud = fence.guarded_cloud()
        self._clock = clock
        self._inventory = Inventory(self.cloud, clock)
        reuse = provider_config.get("cache_stopped_nodes", self.cloud.caches_stopped_nodes)
        memory = shortage_memory(provider_config)
        # Elsewhere only the head is launched, and its price is checked with the rest of the file.
        terms = LatestTerms(provider_config, cluster_name) if fence else lambda: Terms(None, {})
        budget = Budget(terms, self._inventory, clock)
        self._launcher = Launcher(self.cloud, self._inventory, budget, clock, memory=memory, reuse=reuse)
        self._going_down = False
        self._keeping_ray = False  # `ray up --no-restart` on a head that was already there
        self._replacing_head = False
        source = provider_config.get(prepare.SOURCE)  # only the user's commands have it
        self._ending = None if source is None else Ending(self.cloud, source)
        self._teardown = Teardown(self.cloud, self._ending)
        self.upkeep: Upkeep | None = None
        if fence:
            _ray.hush_legacy_warning()
            join_timeout = FleetSettings.of({"provider": provider_config}).join_timeout
            self.upkeep = Upkeep(
                self.cloud,
                self._inventory,
                self._launcher,
                clock,
                state=state_folder(),
                join_timeout=join_timeout,
                reuse=reuse,
                is_in_charge=fence.is_in_charge,
            )
        elif prepare.SOURCE in provider_config:
            self._expire_cached_file()
            if self.cloud.needs_installation:
                shipping.pack(provider_config, cluster_name)  # here, since Ray caches the steps before

    def _expire_cached_file(self) -> None:
        """Delete Ray's cache of the prepared file, whose prices and measurements it would keep for ever."""
        with contextlib.suppress(KeyError, OSError):
            cache = Path(self.provider_config["_config_cache_path"])
            if not self.cloud.rented or time.time() - cache.stat().st_mtime > _CACHED_FILE_LIFE:
                cache.unlink()

    # Preparing the file

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: Config) -> Config:
        if cluster_config["provider"].get(ON_HEAD):
            return cluster_config
        with exiting_on_error():
            return prepare.fill_out(cluster_config)

    @staticmethod
    def bootstrap_config(cluster_config: Config) -> Config:
        if cluster_config["provider"].get(ON_HEAD):
            return cluster_config
        with exiting_on_error():
            if prepare.SOURCE not in cluster_config["provider"]:  # Ray only warned of the failure
                cluster_config = prepare.fill_out(cluster_config)
            cluster_config = prepare.cloud_of(cluster_config).bootstrap(cluster_config)
        prepare.note_access(cluster_config)
        return cluster_config

    def prepare_for_head_node(self, cluster_config: Config) -> Config:
        heads = [each for each in self._inventory.all() if _matches(each, {tag.KIND: tag.HEAD}, LIVE)]
        was_up = any(each.tags.get(tag.STATUS) != tag.UNINITIALIZED for each in heads)
        self._keeping_ray = bool(cluster_config.get("no_restart")) and was_up and not self._replacing_head
        return prepare.for_head(cluster_config, self.cloud)

    # Asking

    def non_terminated_nodes(self, tag_filters: Tags) -> list[str]:
        upkeep = None if tag_filters else self.upkeep  # only the autoscaler asks for all
        if upkeep and self._clock is steady_time:
            upkeep.watch()
        with self._plain_errors():
            instances = self._inventory.refresh()
        hidden = upkeep.after_listing(instances) if upkeep else set()
        return [each.id for each in instances if _matches(each, tag_filters, LIVE) and each.id not in hidden]

    def instance(self, node_id: str) -> Instance:
        found = self._inventory.find(node_id)
        if found is None:
            raise InstanceNotFound(f"{node_id} no longer exists")
        return found

    def is_running(self, node_id: str) -> bool:
        found = self._inventory.known(node_id)
        return found is not None and found.state is State.RUNNING

    def is_terminated(self, node_id: str) -> bool:
        found = self._inventory.find(node_id)
        return found is None or found.state not in LIVE

    def node_tags(self, node_id: str) -> dict[str, str]:
        found = self._inventory.known(node_id)
        return dict(found.tags) if found else {}

    def internal_ip(self, node_id: str) -> str | None:
        found = self._inventory.find(node_id, lambda instance: instance.private_ip)
        return found.private_ip if found else None

    def external_ip(self, node_id: str) -> str | None:
        found = self._inventory.find(node_id, lambda instance: instance.public_ip)
        return found.public_ip if found else None

    def get_command_runner(
        self,
        log_prefix: str,
        node_id: str,
        auth_config: Config,
        cluster_name: str,
        process_runner: ModuleType,
        use_internal_ip: bool,
        docker_config: Config | None = None,
    ) -> FleetRunner:
        arguments = {
            "log_prefix": log_prefix,
            "node_id": node_id,
            "auth_config": auth_config,
            "cluster_name": cluster_name,
            "process_runner": process_runner,
            "use_internal_ip": use_internal_ip,
            "docker_config": docker_config if (docker_config or {}).get("container_name") else None,
        }
        special = self.cloud.command_runner(self.instance(node_id), {**arguments, "provider": self})
        inner = special or super().get_command_runner(**arguments)
        return FleetRunner(inner, self.cloud, lambda: self._to_run_on(node_id))

    def _to_run_on(self, node_id: str) -> Instance:
        """Look up a machine for a command. Ray's set-up goes on by itself, even after the machine's end."""
        found = self.instance(node_id)
        if self.upkeep and (found.state not in LIVE or node_id in self.upkeep.orders().terminate):
            raise InstanceNotFound(f"{node_id} is being given back")
        return found

    # Changing

    def create_node(self, node_config: Config, tags: dict[str, str], count: int) -> None:
        is_head = tags.get(tag.KIND) == tag.HEAD
        source = self.provider_config.get(prepare.SOURCE)
        if is_head and source:
            with exiting_on_error():
                _check_before_renting(self.provider_config)
            head.remember_file(self.cluster_name, source)  # so that even a failed start can be taken down
        orders = self.upkeep.orders() if self.upkeep else MachineOrders()
        try:
            if self.upkeep:
                self.upkeep.drop_outdated(tags)
            spare = [*orders.stop, *orders.terminate]
            self._launcher.launch(node_config, tags, count, resume=orders.resume, spare=spare)
        except CloudError as error:
            if is_head:
                raise exit_for(error) from None
            raise _ray.NodeLaunchException(error.kind, str(error), None) from error
        finally:
            if self.upkeep:
                self.upkeep.report()

    def set_node_tags(self, node_id: str, tags: Tags) -> None:
        # The last thing that `ray up` does, and the only thing under --no-restart with an unchanged file.
        head_is_ready = (
            prepare.SOURCE in self.provider_config
            and tags.get(tag.STATUS) == tag.UP_TO_DATE
            and self.node_tags(node_id).get(tag.KIND) == tag.HEAD
        )
        self._inventory.tag(node_id, tags, must_land=head_is_ready)
        if head_is_ready:
            with exiting_on_error():
                self._finish_going_up(node_id)

    def _finish_going_up(self, head_id: str) -> None:
        if self._keeping_ray:  # Ray has skipped the start commands, and with them the scheduler's
            shell = self.cloud.shell(self.instance(head_id))
            storage.send_keys(self.provider_config, self.cluster_name, shell)
            print(shell.run(head.START_COMMAND, timeout=600), end="")
        backups.retire_handover(self.cluster_name)
        head.remember_file(self.cluster_name, self.provider_config[prepare.SOURCE])
        self._record(self.instance(head_id))

    def locate(self) -> connection.Connection:
        """Write the connection record afresh from what the cloud says."""
        for node_id in self.non_terminated_nodes({tag.KIND: tag.HEAD}):
            return self._record(self.instance(node_id))
        connection.forget(self.cluster_name)
        raise NotFound(f"Cluster {self.cluster_name!r} is not up. Start it with: rayfleet up FILE")

    def _record(self, instance: Instance) -> connection.Connection:
        return head.record(self.cluster_name, self.provider_config["cloud"], self.cloud.shell(instance))

    def nodes_for_teardown(self, tag_filters: Tags) -> list[str]:
        """List the machines for `ray down`: even stopped ones, until the cloud has accepted their end."""
        self._going_down = True
        if not self.cloud.rented:
            _ray.hurry_teardown()
        with self._plain_errors():
            machines = [each for each in self._inventory.refresh() if each.state in _EXISTING]
            if tag_filters.get(tag.KIND) == tag.HEAD:
                self._teardown.wind_up(machines)
            elif _ray.teardown_under_way() == "workers":
                machines = self._teardown.drained(machines, self._inventory.refresh)
        return [each.id for each in machines if _matches(each, tag_filters, _EXISTING)]

    def terminate_node(self, node_id: str) -> None:
        self.terminate_nodes([node_id])

    def terminate_nodes(self, node_ids: list[str]) -> None:
        known = map(self._inventory.known, dict.fromkeys(node_ids))
        instances = [each for each in known if each]  # the rest are gone, or not this cluster's
        if self.upkeep and not self._going_down:
            self.upkeep.release(instances)
            return
        for each in instances:
            if each.tags.get(tag.KIND) == tag.HEAD and not self._going_down:
                self._before_replacing(each)
        if instances:
            with self._plain_errors():
                self._terminate([each.id for each in instances])

    def _terminate(self, node_ids: list[str]) -> None:
        try:
            self.cloud.terminate(node_ids)
        except (Throttled, Unreachable) as error:
            if not self._going_down:
                raise
            logger.warning("%s; trying again", error)  # `ray down` repeats until none is listed
        else:
            self._inventory.note_ended(node_ids)
            if self._ending:
                self._ending.after_ending(node_ids)

    def _plain_errors(self) -> contextlib.AbstractContextManager[None]:
        """Make an error end the user's command. In the head's autoscaler it is raised as usual."""
        in_a_command = prepare.SOURCE in self.provider_config
        return exiting_on_error() if in_a_command else contextlib.nullcontext()

    def _before_replacing(self, old: Instance) -> None:
        if self._ending is None:
            return
        with exiting_on_error():
            _check_before_renting(self.provider_config)  # before the old head is given up
            self._ending.before_replacing(old)
        self._replacing_head = True


def _check_before_renting(provider: Config) -> None:
    prepare.check_local_paths(provider[prepare.SOURCE])
    cap.check_head(provider)
    storage.refuse_if_wrong(provider[prepare.SOURCE])


def _matches(instance: Instance, wanted: Tags, states: Collection[State]) -> bool:
    has_tags = all(instance.tags.get(name) == value for name, value in wanted.items())
    return instance.state in states and has_tags
