"""Run on a head. A Ray task on the worker at the given address uses whichever SDK is installed there."""

import sys

import ray


@ray.remote(num_cpus=0, resources={f"node:{sys.argv[1]}": 0.001})
def state_of(action_id):
    import rayfleet

    return rayfleet.connect().action(action_id).view["state"]


ray.init(address="auto")
print("the worker sees it", ray.get(state_of.remote("long")))
