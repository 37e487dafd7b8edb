"""`provider.fleet.kubernetes`, and what an action may ask of that pool."""

import hashlib
import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.container import parse_port, parse_volume
from rayfleet.specs.fields import AnyCase, InvalidFields, Spec, Text, one_or_many

CLUSTER_LABEL = "rayfleet/cluster"
_WORD = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_NAME = re.compile(rf"{_WORD}(\.{_WORD}){{0,20}}")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9._]{0,61}[A-Za-z0-9])?")

_OWN_PLACEMENT = "Kubernetes chooses the node; remove it"
_OWN_ORDER = "Kubernetes orders its own queue; remove it, and see provider.fleet.kubernetes.queue"
_NO_OUTPUTS = "a pod keeps no outputs; remove it, and write to a volume or a bucket"
_NOT_OFFERED = {
    "code": "a pod cannot fetch it from the head; put the code in the image",
    "requirements": "nothing is installed in a pod; put them in the image",
    "inputs": "a pod cannot fetch them from the head; mount them with volumes",
    "outputs": _NO_OUTPUTS,
    "sync": _NO_OUTPUTS,
    "resume_from": _NO_OUTPUTS,
    "split": "cards are not added up there; give gpus, and gpu_memory for each",
    "group": "its members could not start together there; remove it",
    "ray": "its workers could not be started there; remove it",
    "python": "nothing is installed in a pod; choose it with the image",
    "tty": "a pod has no agent to keep a terminal; remove it",
    "keep_warm": "the fleet rents no node there; remove it",
    "keep_on_failure": "a pod has no agent to keep it open; remove it",
    "nodes": "its members could not start together there; remove it",
    "network": "a pod has its own network; remove it",
    "ulimits": "a pod has the limits of its node's runtime; remove it, or use `ulimit` in a script",
    "devices": "a pod gets devices only from the cluster's plugins; remove it",
    "node": _OWN_PLACEMENT,
    "spot": _OWN_PLACEMENT,
    "priority": _OWN_ORDER,
    "preemptible": _OWN_ORDER,
}


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:70]!r} is not a Kubernetes name; use up to 63 lowercase letters, digits and '-'"
        )
    return name


_Name = Annotated[Text, AfterValidator(_check_name)]


class KubernetesSettings(Spec):
    kubeconfig: Text | None = None  # on the head
    context: Text | None = None
    namespace: _Name | None = None
    service_account: _Name | None = None
    queue: _Name | None = None  # KAI's with `gpu_sharing: kai`, else Kueue's
    gpu_sharing: Annotated[Literal["kai", "hami"], AnyCase] | None = None
    runtime_class: _Name | None = None  # of pods with a GPU
    pull_secrets: Annotated[list[_Name], BeforeValidator(one_or_many)] = []  # already in the namespace

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gpu_sharing == "kai" and self.queue is None:
            raise InvalidInput("gpu_sharing: kai needs a queue, as KAI runs no pod without one; add it")
        return self


def check(spec: ActionSpec, settings: KubernetesSettings) -> None:
    """Refuse whatever a pod cannot honour."""
    fields = type(spec).model_fields
    problems = {
        name: why for name, why in _NOT_OFFERED.items() if getattr(spec, name) != fields[name].default
    }
    if spec.image is None:
        problems["image"] = "a pod needs an image; add one"
    problems |= _card_problems(spec, settings)
    problems |= _container_problems(spec)
    problems |= _option_problems(spec)
    if problems:
        raise InvalidFields([((name,), f"with pool: kubernetes, {why}") for name, why in problems.items()])


def _card_problems(spec: ActionSpec, settings: KubernetesSettings) -> dict[str, str]:
    problems = {}
    if spec.gpu_memory == "auto":
        problems["gpu_memory"] = "use is not measured there, so it cannot be auto; give a size"
    if spec.gpus == "all":
        problems["gpus"] = "the node is not known beforehand; give a number"
    if spec.gpu_model and settings.gpu_sharing != "hami":
        problems["gpu_model"] = "only HAMi chooses cards by model; remove it, or set gpu_sharing: hami"
    return problems


def _container_problems(spec: ActionSpec) -> dict[str, str]:
    problems = {}
    if spec.workdir and not spec.workdir.startswith("/"):
        problems["workdir"] = "it must be an absolute path in the image"
    if any(port.host_port or port.address for port in map(parse_port, spec.ports)):
        problems["ports"] = "ports open at the pod's own address; give each alone, such as 8888"
    sources = [volume.source for volume in map(parse_volume, spec.volumes) if volume.source]
    if not all(map(_NAME.fullmatch, sources)):
        problems["volumes"] = (
            "each names a PersistentVolumeClaim, such as datasets:/data or datasets:/data:ro"
        )
    return problems


def _option_problems(spec: ActionSpec) -> dict[str, str]:
    problems = {}
    if spec.user and None in ids_of(spec.user):
        problems["user"] = "names are not looked up in the image; give numbers, such as 1000:1000"
    if spec.ipc in ("host", "none"):
        problems["ipc"] = "a pod has a large /dev/shm of its own; remove it or set private, and see shm_size"
    if spec.runtime and not _NAME.fullmatch(spec.runtime):
        problems["runtime"] = "it names a RuntimeClass; use lowercase letters, digits and '-'"
    return problems


def ids_of(user: str) -> list[int | None]:
    """Give the number of a user, and of its group if it has one. A name other than root's is None."""
    parts = ("0" if part == "root" else part for part in user.split(":"))
    return [int(part) if part.isdigit() else None for part in parts]


def label_value(text: str) -> str:
    """Make a label's value: the text if Kubernetes allows it, else a likeness that no other text has."""
    if _LABEL_VALUE.fullmatch(text):
        return text
    likeness = re.sub(r"[^A-Za-z0-9]+", "-", text)[:50].strip("-")
    return f"{likeness}-{hashlib.sha256(text.encode()).hexdigest()[:10]}".lstrip("-")


def leftovers_advice(cluster: str, settings: KubernetesSettings) -> str:
    """Tell the user how to empty the pool, when `down` could not."""
    flags = {"context": settings.context, "namespace": settings.namespace}
    where = "".join(f" --{name}={shlex.quote(value)}" for name, value in flags.items() if value)
    kinds = "jobs,deployments,services,hpa,secrets"
    label = f"{CLUSTER_LABEL}={label_value(cluster)}"
    return (
        "The cluster's Jobs and services on Kubernetes may still run. "
        f"To remove them (with Knative, add ksvc):\n  kubectl{where} delete {kinds} -l {label}"
    )
