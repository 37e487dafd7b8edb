"""Writes an action as a pod's template and its Secrets. It calls nothing."""

import base64
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from rayfleet.planning.needs import need_of
from rayfleet.specs.action import ActionSpec, HealthCheck
from rayfleet.specs.action_types import GpuLimit
from rayfleet.specs.container import parse_port, parse_volume
from rayfleet.specs.kubernetes import KubernetesSettings, ids_of
from rayfleet.specs.units import format_mib
from rayfleet.specs.variables import extended, extends_itself, thread_limits
from rayfleet_actors.head.pools.kubernetes import commands
from rayfleet_actors.head.pools.kubernetes.api import SECRET, Object

CONTAINER = "main"
_GPU = "nvidia.com/gpu"
_USER = "REGISTRY_USER"
_PASSWORD = "REGISTRY_PASSWORD"
_PULL_POLICIES = {"missing": "IfNotPresent", "always": "Always", "never": "Never"}


def pod_template(
    spec: ActionSpec,
    settings: KubernetesSettings,
    labels: Mapping[str, str],
    env: Mapping[str, str],
    secret: str,
    secret_variables: Collection[str],
) -> Object:
    """Make a template of only what Knative admits too, unless the action or the settings ask for more."""
    pull_secrets = [pull_secret_name(secret)] if _logs_in(spec) else []
    pull_secrets += settings.pull_secrets
    volumes, mounts = _volumes(spec)
    container = given(
        name=CONTAINER,
        image=spec.image,
        imagePullPolicy=_PULL_POLICIES[spec.pull],
        **commands.program(spec),
        securityContext=spec.user and _run_as(spec.user),
        workingDir=spec.workdir,
        env=_environment(spec, env, secret, secret_variables),
        resources=_resources(spec, settings),
        ports=_ports(spec),
        volumeMounts=mounts,
        livenessProbe=spec.health_check and _probe(spec.health_check, spec),
    )
    kai = settings.gpu_sharing == "kai"
    pod = given(
        containers=[container],
        volumes=volumes,
        imagePullSecrets=[{"name": name} for name in pull_secrets],
        serviceAccountName=settings.service_account,
        automountServiceAccountToken=None if settings.service_account else False,
        enableServiceLinks=False,
        runtimeClassName=spec.runtime or (settings.runtime_class if _cards(spec) else None),
        schedulerName="kai-scheduler" if kai else None,
    )
    queue = {"kai.scheduler/queue": settings.queue} if kai else {}
    return {
        "metadata": {"labels": {**labels, **queue}, "annotations": _gpu_annotations(spec, settings)},
        "spec": pod,
    }


def outside_knative(spec: ActionSpec) -> Object:
    """Give the rest of a pod's spec, for a Job or a Deployment."""
    return given(
        terminationGracePeriodSeconds=math.ceil(spec.stop_grace),
        # As process 1, a command without a handler of its own would never hear TERM.
        shareProcessNamespace=True,
        tolerations=[{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}] if _cards(spec) else None,
    )


def notices(spec: ActionSpec, settings: KubernetesSettings, fleet_limit: GpuLimit) -> list[str]:
    found = []
    if isinstance(spec.gpu_memory, int) and not settings.gpu_sharing:
        found.append(
            f"gpu_memory ({format_mib(spec.gpu_memory)}) takes whole cards here, of any size; "
            "to share cards, set provider.fleet.kubernetes.gpu_sharing to kai or hami"
        )
    wants_hard_limit = (spec.gpu_limit or fleet_limit) == "hard"
    if wants_hard_limit and isinstance(spec.gpu_memory, int) and settings.gpu_sharing == "kai":
        found.append("gpu_limit: hard has no effect here, and KAI sets no limit; gpu_sharing: hami does")
    by_the_shell = commands.set_by_the_shell(spec)
    for name, value in spec.env.items():
        if extends_itself(name, value) and name not in by_the_shell:
            found.append(
                f"{name} replaces the image's, which only a shell in the pod could extend; "
                "give a script, or command as one string"
            )
    return found


def secret_manifests(
    spec: ActionSpec, name: str, labels: Mapping[str, str], values: Mapping[str, str]
) -> list[Object]:
    def secret(name: str, type: str, data: Mapping[str, str]) -> Object:
        encoded = {key: _base64(value) for key, value in data.items()}
        return SECRET.manifest({"name": name, "labels": dict(labels)}, type=type, data=encoded)

    secrets = [secret(name, "Opaque", values)] if values else []
    if _logs_in(spec):
        user = values.get(_USER) or spec.env[_USER]
        login = {"auth": _base64(f"{user}:{values[_PASSWORD]}")}
        data = {".dockerconfigjson": json.dumps({"auths": {_registry(spec.image or ""): login}})}
        secrets.append(secret(pull_secret_name(name), "kubernetes.io/dockerconfigjson", data))
    return secrets


def pull_secret_name(secret: str) -> str:
    return f"{secret}.pull"


def given(**fields: Any) -> Object:
    """Make an object of the fields that are not empty."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def _logs_in(spec: ActionSpec) -> bool:
    return _PASSWORD in spec.secrets and (_USER in spec.secrets or _USER in spec.env)


def _registry(image: str) -> str:
    first, slash, _ = image.partition("/")
    return first if slash and (first == "localhost" or "." in first or ":" in first) else "docker.io"


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _cards(spec: ActionSpec) -> int:
    return spec.gpus if isinstance(spec.gpus, int) else int(spec.gpu_memory is not None)


def _run_as(user: str) -> Object:
    return dict(zip(("runAsUser", "runAsGroup"), ids_of(user), strict=False))


def _ports(spec: ActionSpec) -> list[Object]:
    ports = map(parse_port, spec.ports)
    return [{"containerPort": port.port, "protocol": port.protocol.upper()} for port in ports]


def _environment(
    spec: ActionSpec, added: Mapping[str, str], secret: str, secret_variables: Collection[str]
) -> list[Object]:
    by_the_shell = commands.set_by_the_shell(spec)
    own = {name: extended(name, text, "") for name, text in spec.env.items() if name not in by_the_shell}
    plain = {**thread_limits(spec.cpus, spec.env), **own, **added, "RAYFLEET_NODE_ID": "kubernetes"}
    if isinstance(spec.gpu_memory, int):
        plain["RAYFLEET_GPU_MEMORY_MIB"] = str(spec.gpu_memory)
    if not _cards(spec):
        plain["CUDA_VISIBLE_DEVICES"] = ""
    if spec.runtime and not _cards(spec):  # NVIDIA's would give one of CUDA's images every card
        plain["NVIDIA_VISIBLE_DEVICES"] = "void"
    variables: list[Object] = [
        {"name": name, "value": commands.literal(text)}
        for name, text in plain.items()
        if name not in secret_variables
    ]
    for name in secret_variables:
        variables.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}})
    return variables


def _resources(spec: ActionSpec, settings: KubernetesSettings) -> Object:
    limits = {"memory": f"{spec.memory}Mi"} if spec.memory else {}
    sharing = settings.gpu_sharing if spec.gpu_memory else None
    if _cards(spec) and sharing != "kai":  # KAI takes a share by annotation, and refuses a count beside it
        limits[_GPU] = str(_cards(spec))
    if sharing == "hami":
        limits["nvidia.com/gpumem"] = str(spec.gpu_memory)  # MiB on each card
    return given(requests={"cpu": f"{need_of(spec).milli_cpus}m", **limits}, limits=limits)


def _gpu_annotations(spec: ActionSpec, settings: KubernetesSettings) -> dict[str, str]:
    if settings.gpu_sharing == "kai" and spec.gpu_memory:
        several = {"gpu-fraction-num-devices": str(spec.gpus)} if _cards(spec) > 1 else {}
        return {"gpu-memory": str(spec.gpu_memory), **several}
    return {"nvidia.com/use-gputype": ",".join(spec.gpu_model)} if spec.gpu_model else {}


def _volumes(spec: ActionSpec) -> tuple[list[Object], list[Object]]:
    """Give the pod's volumes and its container's mounts."""
    volumes: dict[str, Object] = {}
    mounts: list[Object] = []
    for source, target, options in map(parse_volume, spec.volumes):
        origin = {"persistentVolumeClaim": {"claimName": source}} if source else {"emptyDir": {}}
        volume = volumes.setdefault(source or target, {"name": f"volume-{len(volumes)}", **origin})
        mounts.append({"name": volume["name"], "mountPath": target, "readOnly": "ro" in options})
    if all(mount["mountPath"] != "/dev/shm" for mount in mounts):
        # The runtime's own 64 MiB is too little for PyTorch's data loaders.
        memory = given(medium="Memory", sizeLimit=f"{spec.shm_size}Mi" if spec.shm_size else None)
        volumes["/dev/shm"] = {"name": "shm", "emptyDir": memory}
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    return list(volumes.values()), mounts


def _probe(check: HealthCheck, spec: ActionSpec) -> Object:
    way: Object = {"tcpSocket": {"port": check.port}}
    if check.command:
        way = {"exec": {"command": commands.probe_words(check.command, spec)}}
    elif check.path:
        way = {"httpGet": {"port": check.port, "path": check.path}}
    return way | {
        "periodSeconds": math.ceil(check.interval),
        "timeoutSeconds": math.ceil(check.interval),
        "initialDelaySeconds": math.ceil(check.start_period),
        "failureThreshold": check.failures,
    }
