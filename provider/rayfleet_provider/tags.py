"""The tags on a machine: Ray's, as `ray.autoscaler.tags` names them, and ours."""

CLUSTER_TAG = "ray-cluster-name"
KIND = "ray-node-type"
TYPE = "ray-user-node-type"
STATUS = "ray-node-status"
LAUNCH_CONFIG = "ray-launch-config"
RUNTIME_CONFIG = "ray-runtime-config"  # present once the machine has been set up
HEAD = "head"
WORKER = "worker"
UNINITIALIZED = "uninitialized"
UP_TO_DATE = "up-to-date"
UPDATE_FAILED = "update-failed"

LAUNCH_KEY = "rayfleet-launch"
STOPPED_BY_USER = "rayfleet-held"  # "yes" on a machine whose disk is a user's, and not a spare
