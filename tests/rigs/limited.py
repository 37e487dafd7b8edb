"""What the tests of hard limits on a real agent share."""

import os
import subprocess
from contextlib import ExitStack

from rayfleet.protocol.catalog import CardOffer, NodeType

TWO_CARDS = NodeType("gpu", 8, 16384, (CardOffer("T4", 16384),) * 2)
CONTEXT_MIB = 300  # of which the library foresees 80


def launch(node, command, mib=4096, **fields):
    return node.launch(command, slices=[node.slice(mib)], **fields)


def until_measured(node, key, mib):
    return node.wait(key, lambda status: status.usage.get("gpu_memory_mib") == mib, f"a use of {mib} MiB")


def lease_on(node, mib=4096, **fields):
    """Take a lease, and give its status once it may be joined."""
    return node.running(launch(node, None, mib, lease=True, **fields))


class Workers(ExitStack):
    """Starts processes with a lease's variables, as a raylet does, and kills them at the end."""

    def start(self, lease, command, client="present", **variables):
        env = {
            "CUDA_VISIBLE_DEVICES": lease.lease_variables["CUDA_VISIBLE_DEVICES"],
            "RAYFLEET_ACTION_ID": lease.key.action,
            "RAYFLEET_NODE_ID": "node-1",
        }
        if client == "present":
            env |= lease.lease_variables
        process = subprocess.Popen(
            command,
            env=os.environ | env | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process
