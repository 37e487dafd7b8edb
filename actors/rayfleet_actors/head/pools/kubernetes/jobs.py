"""Writes an attempt as a Job, which carries all that a restarted scheduler needs to know of it."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import NamedTuple

from rayfleet.specs.action_types import GpuLimit
from rayfleet.specs.kubernetes import KubernetesSettings, label_value
from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes import pods
from rayfleet_actors.head.pools.kubernetes.api import JOB, Object
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL, Owner, annotations_of
from rayfleet_actors.head.stored import Reader
from rayfleet_actors.protocol.messages import AttemptKey, Launch

_ANNOTATION = "rayfleet/attempt"
# A Job is deleted once its result is stored. This is for a head that never returns.
_KEPT_SECONDS = 14 * 86400


class Record(NamedTuple):
    key: AttemptKey
    timeout: float | None
    notices: list[str]


@dataclass(frozen=True)
class _Annotation:
    action: str
    number: int
    timeout: float | None
    notices: list[str]


_FORMAT = Format("record")
_READER = Reader(_FORMAT, _Annotation)


def job_name(owner: Owner, key: AttemptKey) -> str:
    likeness = re.sub(r"[^a-z0-9]+", "-", key.action.lower())[:24].strip("-")
    digest = hashlib.sha256(f"{owner.id}/{key.action}".encode()).hexdigest()[:8]
    return f"rayfleet-{likeness}-{digest}-{key.number}"


def job_manifests(
    launch: Launch, owner: Owner, settings: KubernetesSettings, fleet_limit: GpuLimit
) -> tuple[Object, list[Object]]:
    """Make the manifests of an attempt's Job and of its Secrets."""
    key = launch.key
    spec = launch.spec
    name = job_name(owner, key)
    labels = {**owner.labels, JOB_LABEL: name, "rayfleet/action": label_value(key.action)}
    env = {**launch.env, "RAYFLEET_ACTION_ID": key.action, "RAYFLEET_ATTEMPT": str(key.number)}
    template = pods.pod_template(spec, settings, labels, env, name, launch.secrets)
    template["spec"] |= pods.outside_knative(spec) | {"restartPolicy": "Never"}
    notices = pods.notices(spec, settings, fleet_limit)
    if launch.same_container:
        notices.append("a pod never starts again, so this is a new container")
    record = _FORMAT.stamp(asdict(_Annotation(key.action, key.number, spec.timeout, notices)))
    annotations = {_ANNOTATION: json.dumps(record)}
    job = JOB.manifest(
        {"name": name, "labels": labels | _queue_label(settings), "annotations": annotations},
        spec={
            "backoffLimit": 0,  # retries are the scheduler's
            "podReplacementPolicy": "Failed",
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template,
        },
    )
    return job, pods.secret_manifests(spec, name, labels, launch.secrets)


def _queue_label(settings: KubernetesSettings) -> dict[str, str]:
    if not settings.queue:
        return {}
    label = "kai.scheduler/queue" if settings.gpu_sharing == "kai" else "kueue.x-k8s.io/queue-name"
    return {label: settings.queue}


def record_of(job: Object, owner: Owner) -> Record | None:
    """Read a Job's record, or raise Unreadable. None for one that only looks like ours, such as a copy."""
    name = job["metadata"]["name"]
    text = annotations_of(job).get(_ANNOTATION)
    if text is None:
        return None
    stored = _READER.load_json(text, f"of the Job {name}")
    key = AttemptKey(stored.action, stored.number)
    return Record(key, stored.timeout, stored.notices) if job_name(owner, key) == name else None
