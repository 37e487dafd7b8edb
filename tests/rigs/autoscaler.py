"""FleetProvider on a head, over a cloud in memory. The test plays Ray's autoscaler and the scheduler."""

from rayfleet.protocol.exchange import CloudReport, MachineOrders
from rayfleet_provider import FleetProvider, tags
from rigs.memory_cloud import MemoryCloud, worker_tags


class Head:
    def __init__(self, state):
        self.state = state
        self.cloud = MemoryCloud()
        self.order()
        self.start()

    def start(self, **settings):
        config = {"cloud": "memory", "on_head": True, **settings}
        self.provider = FleetProvider(config, "demo", cloud=self.cloud, clock=lambda: self.cloud.now)

    def order(self, **lists):
        MachineOrders(**lists).write(self.state)

    def launch(self, count=1, type="small", launch_config="hash"):
        self.provider.create_node({}, worker_tags(type, launch_config), count)

    def joined(self, count=1):
        self.launch(count)
        for node_id in self.listing():
            self.provider.set_node_tags(node_id, {tags.STATUS: tags.UP_TO_DATE})

    def listing(self, after=0):
        self.cloud.now += after
        listed = self.provider.non_terminated_nodes({})
        self.provider.upkeep.wait()
        return sorted(listed)

    def states(self):
        return {each.id: each.state for each in self.cloud.machines.values()}

    @property
    def report(self):
        return CloudReport.read(self.state)
