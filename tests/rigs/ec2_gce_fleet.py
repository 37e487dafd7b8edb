"""The real FleetProvider on a fake cloud, called as Ray calls it."""

import copy
from pathlib import Path

from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet.storage.files import state_folder
from rayfleet_provider import FleetProvider
from rayfleet_provider.node.shell import ON_HEAD
from rayfleet_provider.setup import prepare

CLUSTER = "team_a"
EXAMPLES = Path(__file__).parents[2] / "cluster_configs"


def worker_tags(type_name="gpu", cluster=CLUSTER):
    return {
        "ray-node-name": f"ray-{cluster}-worker",
        "ray-node-type": "worker",
        "ray-user-node-type": type_name,
        "ray-node-status": "uninitialized",
        "ray-launch-config": "hash",
    }


def cluster_file(rig, node_config=None, **provider):
    """One head type, `head`, and one worker type, `gpu`."""
    types = {
        "head": {"resources": {}, "node_config": rig.node_config},
        "gpu": {"resources": {}, "node_config": rig.node_config if node_config is None else node_config},
    }
    cluster = {"cluster_name": CLUSTER, "max_workers": 4, "head_node_type": "head"}
    cluster |= {"provider": rig.provider | provider, "available_node_types": copy.deepcopy(types)}
    return cluster | {f"{who}setup_commands": [] for who in ("", "head_", "worker_")}


def prepared(cluster):
    """What `ray up` makes of a file before it launches anything, Ray's validation included."""
    from ray.autoscaler._private.commands import _bootstrap_config

    return _bootstrap_config(copy.deepcopy(cluster), no_config_cache=True)


class Head:
    """The autoscaler's side. Given a prepared file, it launches that file's types."""

    def __init__(self, rig, cluster=None, **settings):
        MachineOrders().write(state_folder())  # as a scheduler with no actions does
        self.rig = rig
        self.cluster = cluster or cluster_file(rig)
        section = {key: value for key, value in self.cluster["provider"].items() if key != prepare.SOURCE}
        self.provider = FleetProvider(
            section | settings | {ON_HEAD: True}, self.cluster["cluster_name"], clock=rig.clock
        )

    def add(self, count=1, type_name="gpu"):
        """Returns the ids that the fake gained."""
        before = set(self.rig.alive())
        node_config = self.cluster["available_node_types"][type_name]["node_config"]
        self.provider.create_node(node_config, worker_tags(type_name, self.cluster["cluster_name"]), count)
        return sorted(self.rig.alive() - before)

    def nodes(self):
        """One pass of the autoscaler's loop."""
        found = self.provider.non_terminated_nodes({})
        self.provider.upkeep.wait()
        return sorted(found)

    def shortage(self, type_name="gpu"):
        """What `why` is told."""
        return CloudReport.read(state_folder()).shortages[type_name].cause


def down(rig, cluster_name=CLUSTER):
    """As `ray down` does it, on the user's machine."""
    provider = FleetProvider(rig.provider, cluster_name, clock=rig.clock)
    provider.terminate_nodes(provider.nodes_for_teardown({"ray-node-type": "worker"}))
