import itertools
import re
from pathlib import Path

import pytest
import yaml

from rigs.k8s import kubernetes
from rigs.sdk import one_node_fleet
from rigs.waiting import until

_RBAC = "rbac.authorization.k8s.io"
_ROOTS = {
    "jobs": "/apis/batch/v1",
    "deployments": "/apis/apps/v1",
    "horizontalpodautoscalers": "/apis/autoscaling/v2",
    "endpointslices": "/apis/discovery.k8s.io/v1",
    "rayclusters": "/apis/ray.io/v1",
    "ksvc": "/apis/serving.knative.dev/v1",
    "roles": f"/apis/{_RBAC}/v1",
    "rolebindings": f"/apis/{_RBAC}/v1",
}
_numbers = itertools.count(1)


class Namespace:
    """As its administrator sees it. The fleet has only the role that the manual gives."""

    def __init__(self, k8s, door, folder):
        self.k8s, self.door, self._folder = k8s, door, folder
        self.name = f"test-{next(_numbers)}"
        k8s.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        manual = (Path(__file__).parents[2] / "docs/guides/kubernetes.md").read_text()
        self.create("roles", yaml.safe_load(re.search(r"```yaml\n(apiVersion: rbac.*?)```", manual, re.S)[1]))
        binding = {
            "metadata": {"name": "rayfleet"},
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": "rayfleet"},
            "subjects": [{"apiGroup": _RBAC, "kind": "User", "name": "rayfleet"}],
        }
        self.create("rolebindings", binding)
        until(lambda: self.all("serviceaccounts"), "the namespace's account")

    def fleet(self, **settings):
        pool = {"kubeconfig": self.door.kubeconfig("rayfleet", self.name), **settings}
        return one_node_fleet(self._folder / str(next(_numbers)), kubernetes=pool)

    def _path(self, plural):
        return f"{_ROOTS.get(plural, '/api/v1')}/namespaces/{self.name}/{plural.replace('ksvc', 'services')}"

    def all(self, plural):
        return self.k8s.call("GET", self._path(plural))["items"]

    def names(self, *plurals):
        return [each["metadata"]["name"] for plural in plurals for each in self.all(plural)]

    def create(self, plural, manifest, below=""):
        return self.k8s.call("POST", self._path(plural) + below, manifest)

    def patch(self, plural, name, changes):
        return self.k8s.call("PATCH", f"{self._path(plural)}/{name}", changes)

    def delete(self, plural, name):
        self.k8s.call("DELETE", f"{self._path(plural)}/{name}?propagationPolicy=Background")


@pytest.fixture(scope="module")
def k8s(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("k8s")) as rig:
        yield rig


@pytest.fixture
def namespace(k8s, tmp_path):
    with k8s.door() as door:
        yield Namespace(k8s, door, tmp_path)
