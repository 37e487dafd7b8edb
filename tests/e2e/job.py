"""Run by `ray job submit`. It prints what it saw as one line of JSON, then dies holding its lease."""

import json
import os
import time

import ray

import rayfleet


def whereabouts():
    labels = ray.get_runtime_context().get_node_labels()
    return {"node": labels["rayfleet/node-id"], "cards": os.environ.get("CUDA_VISIBLE_DEVICES")}


class Model:
    def describe(self):
        return whereabouts() | {"leases": [lease.id for lease in rayfleet.connect().actions(name="model")]}

    def hold(self, mib):
        self.ballast = os.urandom(2**20) * mib
        return {name: os.environ[name] for name in ("RAYFLEET_CAP_FRACTION", "PYTHONPATH")}


ray.init(runtime_env={"env_vars": {"PYTHONPATH": "/of/the/job"}})
fleet = rayfleet.connect()
action = fleet.submit(command="sleep 600", gpu_memory="4GiB")
lease = fleet.reserve(gpu_memory="4GiB", name="model", timeout=200)
model = ray.remote(Model).options(**lease.options).remote()
plain = ray.remote(num_gpus=1)(whereabouts).remote()
seen = {
    "action": action.id,
    "lease": lease.id,
    "model": ray.get(model.describe.remote()),
    "plain": ray.get(plain),
    "variables": ray.get(model.hold.remote(200)),
}
while (fleet.action(lease).view["peak"].get("memory_mib") or 0) < 200:
    time.sleep(0.1)
print("SEEN", json.dumps(seen), flush=True)
os._exit(0)
