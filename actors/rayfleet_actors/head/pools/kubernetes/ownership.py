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
        """A selector that also finds what a cluster of this name made before it lost its history."""
        return f"{OWNER_LABEL},{CLUSTER_LABEL}={label_value(self.cluster)}"

    def made(self, found: Object) -> bool:
        """Say whether a cluster of this name made the object."""
        labels = labels_of(found)
        return OWNER_LABEL in labels and labels.get(CLUSTER_LABEL) == label_value(self.cluster)

    def is_another_clusters(self, found: Object) -> bool:
        return labels_of(found).get(CLUSTER_LABEL) not in (None, label_value(self.cluster))


def labels_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def annotations_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("annotations") or {}


def version_number(found: Object) -> int | None:
    text = labels_of(found).get(VERSION_LABEL, "").removeprefix("v")
    return int(text) if text.isdecimal() else None


def owned(manifest: Object, kind: Kind, owner: Object) -> Object:
    """Give the manifest an owner, with which Kubernetes will delete it."""
    name = owner["metadata"]["name"]
    uid = owner["metadata"]["uid"]
    reference = {"apiVersion": kind.api_version, "kind": kind.name, "name": name, "uid": uid}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [reference]}}
