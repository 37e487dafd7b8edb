"""The labels by which a cluster knows what it made."""

from dataclasses import dataclass

from rayfleet.specs.kubernetes import CLUSTER_LABEL, label_value
from rayfleet_actors.head.pools.kubernetes.api import Kind, Object

OWNER_LABEL = "rayfleet/owner"
JOB_LABEL = "rayfleet/job"
SERVICE_LABEL = "rayfleet/service"
USER_LABEL = "rayfleet/user"
VERSION_LABEL = "rayfleet/version"


@dataclass(frozen=True)
class Owner:
    cluster: str
    # Random, and kept with the history: two clusters of one name must not end each other's Jobs.
    id: str

    @property
    def labels(self) -> dict[str, str]:
        return {
            "app.kubernetes.io/managed-by": "rayfleet",
            CLUSTER_LABEL: label_value(self.cluster),
            OWNER_LABEL: self.id,
        }

    @property
    def selector(self) -> str:
        return f"{OWNER_LABEL}={self.id}"

    @property
    def selector_by_name(self) -> str:
        """Also what a cluster of this name made before it lost its history."""
        return f"{OWNER_LABEL},{CLUSTER_LABEL}={label_value(self.cluster)}"

    def made(self, found: Object) -> bool:
        return OWNER_LABEL in labels_of(found) and labels_of(found).get(CLUSTER_LABEL) == label_value(
            self.cluster
        )


def labels_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def annotations_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("annotations") or {}


def owned(manifest: Object, kind: Kind, owner: Object) -> Object:
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    reference = {"apiVersion": kind.api_version, "kind": kind.name, "name": name, "uid": uid}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [reference]}}
