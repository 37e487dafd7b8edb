"""Writes a service as a Knative Service, or as a Deployment with its Service and autoscaler."""

import json
import math
from dataclasses import dataclass

from rayfleet.specs.action_types import GpuLimit
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.kubernetes import CLUSTER_LABEL, KubernetesSettings, check, label_value
from rayfleet.specs.service import Autoscaling, ServiceSpec, below
from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes import pods
from rayfleet_actors.head.pools.kubernetes.api import AUTOSCALER, DEPLOYMENT, KNATIVE, SERVICE, Kind, Object
from rayfleet_actors.head.pools.kubernetes.ownership import (
    SERVICE_LABEL,
    USER_LABEL,
    VERSION_LABEL,
    Owner,
    annotations_of,
)
from rayfleet_actors.head.stored import Reader, StoredSpec

_ANNOTATION = "rayfleet/service"
_USUAL_PORT = 8080
_PORT_NAME = "http1"  # one that Knative admits too
_PROVING_SECONDS = 10  # an open port, which is all that a pod without a readiness path shows, proves little


@dataclass(frozen=True)
class Version:
    spec: ServiceSpec
    number: int
    user: str | None
    secret_variables: list[str]

    @property
    def secret(self) -> str:
        """The name of its Secret. Each version has its own, as the one before may go on serving."""
        return f"rayfleet.{self.spec.name}.v{self.number}"

    def labels(self, owner: Owner) -> dict[str, str]:
        user = {USER_LABEL: label_value(self.user)} if self.user else {}
        return {**owner.labels, SERVICE_LABEL: self.spec.name, VERSION_LABEL: str(self.number), **user}


@dataclass(frozen=True)
class _Annotation:
    spec: StoredSpec
    version: int
    user: str | None
    secrets: list[str]


_FORMAT = Format("record")
_READER = Reader(_FORMAT, _Annotation)


def version_of(workload: Object) -> Version | None:
    """Read the version that a workload records, or raise Unreadable. None if it records none."""
    text = annotations_of(workload).get(_ANNOTATION)
    if text is None:
        return None
    stored = _READER.load_json(text, f"of the service {workload['metadata']['name']}")
    return Version(stored.spec, stored.version, stored.user, stored.secrets)


def _annotation(version: Version) -> dict[str, str]:
    record = {
        "spec": version.spec.dump(),
        "version": version.number,
        "user": version.user,
        "secrets": version.secret_variables,
    }
    return {_ANNOTATION: json.dumps(_FORMAT.stamp(record))}


def check_service(spec: ServiceSpec, settings: KubernetesSettings, kind: Kind) -> None:
    """Raise InvalidFields for all that this kind of workload cannot honour."""
    check(spec, settings)
    scaling = spec.autoscaling
    problems: dict[tuple[str, ...], str] = {}
    if spec.auth == "token" and "auth" in spec.model_fields_set:
        problems["auth",] = "no gateway checks tokens there; leave auth out, and only pods can reach it"
    if spec.ports:
        problems["ports",] = "a replica serves on $PORT alone; remove it, and name a fixed one as `port`"
    if scaling.inactivity_ttl:
        problems["autoscaling", "inactivity_ttl"] = "the fleet does not see its requests; remove it"
    if kind == KNATIVE and "stop_grace" in spec.model_fields_set:
        problems["stop_grace",] = "Knative sets it, from its request timeout; remove it"
    if kind == DEPLOYMENT and scaling.concurrency:
        problems["autoscaling", "concurrency"] = "only Knative can keep to it; install Knative, or remove it"
    if problems:
        raise InvalidFields([(path, f"with pool: kubernetes, {why}") for path, why in problems.items()])


def notices(spec: ServiceSpec, settings: KubernetesSettings, fleet_limit: GpuLimit, kind: Kind) -> list[str]:
    scaling = spec.autoscaling
    said = pods.notices(spec, settings, fleet_limit)
    if kind == DEPLOYMENT and scaling.follows_requests and _fixed_count(scaling) != scaling.max_scale:
        said.append(
            f"without Knative it stays at {_fixed_count(scaling)} whatever its {scaling.metric}; "
            "install Knative, or use metric cpu or memory"
        )
    return said


def manifests(
    version: Version, kind: Kind, owner: Owner, settings: KubernetesSettings
) -> list[tuple[Kind, Object]]:
    """Make a version's manifests. The first is the workload, which owns the others."""
    spec = version.spec
    labels = version.labels(owner)
    template = _template(version, kind, labels, settings)
    metadata = {"name": spec.name, "labels": labels, "annotations": _annotation(version)}
    if kind == DEPLOYMENT:
        return _deployment(spec, metadata, template)
    if spec.auth != "none":
        metadata["labels"] = labels | {"networking.knative.dev/visibility": "cluster-local"}
    template["spec"]["containerConcurrency"] = spec.autoscaling.concurrency
    return [(KNATIVE, KNATIVE.manifest(metadata, spec={"template": template}))]


def _template(version: Version, kind: Kind, labels: dict[str, str], settings: KubernetesSettings) -> Object:
    spec = version.spec
    port = spec.port or _USUAL_PORT
    env = {} if kind == KNATIVE else {"PORT": str(port)}  # Knative sets it, and refuses ours
    env["RAYFLEET_PATH_PREFIX"] = spec.kept_prefix
    template = pods.pod_template(spec, settings, labels, env, version.secret, version.secret_variables)
    probe = spec.readiness and {"httpGet": {"port": port, "path": below(spec.kept_prefix, spec.readiness)}}
    template["spec"]["containers"][0] |= {
        "ports": [pods.given(containerPort=port, name=_PORT_NAME if spec.port else None)],
        "readinessProbe": probe or {"tcpSocket": {"port": port}},
    }
    annotations = template["metadata"]["annotations"]
    if kind == KNATIVE:
        annotations |= _knative_annotations(spec.autoscaling)
    if clashes := sorted(annotations.keys() & spec.annotations.keys()):
        raise InvalidFields(
            [(("annotations", clashes[0]), "follows from the service's own fields; set those")]
        )
    annotations |= spec.annotations
    return template


def _knative_annotations(scaling: Autoscaling) -> dict[str, str]:
    """Put the settings into Knative's words. Defaults are written out, as its own may have been changed."""
    values: dict[str, float | str | None] = {
        "class": f"{'kpa' if scaling.follows_requests else 'hpa'}.autoscaling.knative.dev",
        "metric": scaling.metric,
        "target": scaling.target or round(scaling.load_per_replica * 100 / scaling.target_utilization),
        "min-scale": scaling.fewest,
        "max-scale": scaling.max_scale or None,
        "initial-scale": scaling.initial_scale,
        "window": f"{scaling.window:g}s",
        "scale-down-delay": f"{scaling.scale_down_delay:g}s",
    }
    if scaling.follows_requests:
        values |= {
            "target-utilization-percentage": scaling.target_utilization,
            "panic-window-percentage": scaling.panic_window_percentage,
            "panic-threshold-percentage": scaling.panic_threshold_percentage,
            "scale-to-zero-pod-retention-period": f"{scaling.scale_to_zero_pod_retention_period:g}s",
        }
    else:
        values["target"] = math.ceil(scaling.load_per_replica)
    annotations = {
        f"autoscaling.knative.dev/{name}": str(value).removesuffix(".0")
        for name, value in values.items()
        if value is not None
    }
    return annotations | {"serving.knative.dev/progress-deadline": f"{math.ceil(scaling.progress_deadline)}s"}


def _fixed_count(scaling: Autoscaling) -> int:
    return scaling.min_scale or max(scaling.initial_scale, 1)


def _deployment(spec: ServiceSpec, metadata: Object, template: Object) -> list[tuple[Kind, Object]]:
    scaling = spec.autoscaling
    plain = {"name": spec.name, "labels": metadata["labels"]}
    selector = {name: metadata["labels"][name] for name in (CLUSTER_LABEL, SERVICE_LABEL)}
    template["spec"] |= pods.outside_knative(spec)
    deployment = pods.given(
        replicas=_fixed_count(scaling) if scaling.follows_requests else None,  # else it is the autoscaler's
        selector={"matchLabels": selector},
        strategy={"rollingUpdate": {"maxUnavailable": 0}},
        minReadySeconds=None if spec.readiness else min(_PROVING_SECONDS, int(scaling.progress_deadline / 2)),
        progressDeadlineSeconds=math.ceil(scaling.progress_deadline),
        template=template,
    )
    # By its name, so that the pods of both versions are reached while `port` changes.
    target_port = _PORT_NAME if spec.port else _USUAL_PORT
    ports = [{"name": "http", "port": 80, "targetPort": target_port}]
    made = [
        (DEPLOYMENT, DEPLOYMENT.manifest(metadata, spec=deployment)),
        (SERVICE, SERVICE.manifest(plain, spec={"selector": selector, "ports": ports})),
    ]
    if not scaling.follows_requests:
        made.append((AUTOSCALER, AUTOSCALER.manifest(plain, spec=_autoscaler(spec.name, scaling))))
    return made


def _autoscaler(name: str, scaling: Autoscaling) -> Object:
    load = math.ceil(scaling.load_per_replica)
    target: Object = {"type": "Utilization", "averageUtilization": load}
    if scaling.metric == "memory":
        target = {"type": "AverageValue", "averageValue": f"{load}Mi"}
    calm = int(max(scaling.window, scaling.scale_down_delay))
    return {
        "scaleTargetRef": {"apiVersion": DEPLOYMENT.api_version, "kind": DEPLOYMENT.name, "name": name},
        "minReplicas": scaling.fewest,
        "maxReplicas": scaling.most,
        "metrics": [{"type": "Resource", "resource": {"name": scaling.metric, "target": target}}],
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": calm}},
    }
