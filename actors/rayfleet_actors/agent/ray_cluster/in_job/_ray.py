"""All that this package uses of the action's Ray. Much is private to Ray, and the same since 2.40."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ray._private import node, ray_constants, services, state
from ray.autoscaler.node_provider import NodeProvider
from ray.core.generated import autoscaler_pb2

from .demand import Bundle, Demand

__all__ = ["Cluster", "NodeProvider", "ray_start"]

_raylet: Any = importlib.import_module("ray._raylet")  # its stubs lack what is used here
_NAMESPACE = b"rayfleet"
_PATIENCE = 30


def ray_start(arguments: list[str], host: str, temp: str, only_for: Mapping[str, Mapping[str, str]]) -> None:
    """Run `ray start` here. `only_for` has the variables that one step of it gets, by the step's name."""
    # Ray's command goes on without Serve's subcommands, whose import is over a third of its own.
    sys.modules["ray.serve.scripts"] = None  # type: ignore[assignment]
    from ray.scripts import scripts

    # On the local cloud all runs in Ray's one-machine mode, in which it would refuse to start a worker.
    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_, **__: host
    for step, variables in only_for.items():
        setattr(node.Node, step, _with_variables(getattr(node.Node, step), variables))
    begin = node.Node.__init__

    def begin_apart(self: Any, parameters: Any, *more: Any, **options: Any) -> None:
        parameters.temp_dir = temp  # an older Ray would give a worker the head's, whatever the option says
        parameters.ray_client_server_port = None  # its server's ports are fixed, so two would clash
        begin(self, parameters, *more, **options)

    node.Node.__init__ = begin_apart
    scripts.cli.main(
        ["start", f"--node-ip-address={host}", *arguments], prog_name="ray", standalone_mode=False
    )


def _with_variables(step: Callable[..., Any], variables: Mapping[str, str]) -> Callable[..., Any]:
    def run(*arguments: Any, **options: Any) -> Any:
        before = dict(os.environ)
        os.environ.update(variables)
        try:
            return step(*arguments, **options)
        finally:
            os.environ.clear()
            os.environ.update(before)

    return run


class Cluster:
    """A connection to the head of the action's Ray."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client = _raylet.GcsClient(address=address)
        self._tables: Any = None

    def put(self, key: str, value: str) -> None:
        self._client.internal_kv_put(key.encode(), value.encode(), True, _NAMESPACE, _PATIENCE)

    def get(self, key: str) -> str | None:
        value: bytes | None = self._client.internal_kv_get(key.encode(), _NAMESPACE, _PATIENCE)
        return None if value is None else value.decode()

    def describe(self, groups: Mapping[str, Mapping[str, Any]]) -> None:
        """Publish the autoscaler's node types, where a later Ray's libraries look for them.

        Data can then grow a cluster that has no worker, and Train refuses at once what could never fit.
        """
        key = getattr(_raylet, "GCS_AUTOSCALER_CLUSTER_CONFIG_KEY", None)
        if key is None:
            return
        config = autoscaler_pb2.ClusterConfig()
        for name, group in groups.items():
            config.node_group_configs.add(
                name=name,
                resources=group["resources"],
                min_count=group["min_workers"],
                max_count=1 if name == "head" else group["max_workers"],
            )
        namespace = _raylet.GCS_AUTOSCALER_STATE_NAMESPACE.encode()
        self._client.internal_kv_put(key.encode(), config.SerializeToString(), True, namespace, _PATIENCE)

    def demand(self) -> Demand:
        reply = self._client.get_cluster_resource_state(timeout_s=_PATIENCE)
        now = autoscaler_pb2.GetClusterResourceStateReply.FromString(reply).cluster_resource_state
        requested = []
        for constraint in now.cluster_resource_constraints:
            counted = getattr(constraint, "resource_requests", None) or getattr(constraint, "min_bundles", ())
            requested += [(_bundle(each.request), each.count) for each in counted]
        return Demand(
            tasks=[_bundle(each.request) for each in now.pending_resource_requests],
            groups=[list(map(_bundle, gang.requests)) for gang in now.pending_gang_resource_requests],
            requested=requested,
            joined={each.instance_id for each in now.node_states},
        )

    def runs_train(self) -> bool:
        """Whether a run of Ray Train is under way. It asks for its workers before it makes their group."""
        if self._tables is None:
            self._tables = state.GlobalState()
            self._tables._initialize_global_state(_options_for(self._address))
        actors = self._tables.actor_table(None, actor_state_name="ALIVE").values()
        return any(actor["ActorClassName"] == "TrainController" for actor in actors)


def _options_for(address: str) -> Any:
    options = _raylet.GcsClientOptions
    if hasattr(options, "create"):
        return options.create(address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
    return options.from_gcs_address(address)


def _bundle(request: Any) -> Bundle:
    return dict(request.resources_bundle)
