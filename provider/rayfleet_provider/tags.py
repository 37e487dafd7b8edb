"""The tags on a machine: Ray's, as `ray.autoscaler.tags` names them, and ours."""

CLUSTER_TAG = "ray-cluster-name"
KIND = "ray-node-type"
TYPE = "ray-user-node-type"
STATUS = "ray-node-status"
LAUNCH_CONFIG = "ray-launch-config"
RUNTIME_CONFIG = "ray-runtime-config"  # present once the machine has been set up
HEAD = "head"
UP_TO_DATE = "up-to-date"

LAUNCH_KEY = "rayfleet-launch"
HELD = "rayfleet-held"  # "yes" on a machine that a user stopped: its disk is theirs, not a spare
