"""An attempt as a Job, which carries all that a restarted scheduler needs to know of it. Pure."""

import hashlib
import json
import re
from typing import NamedTuple

from rayfleet.specs.kubernetes import KubernetesSettings, label_value
from rayfleet_actors.head.pools.kubernetes import pods
from rayfleet_actors.head.pools.kubernetes.api import JOB, Object
from rayfleet_actors.head.pools.kubernetes.ownership import JOB_LABEL, Owner, annotations_of
from rayfleet_actors.protocol.messages import AttemptKey, Launch

_FORMAT = 1
_RECORD = "rayfleet/attempt"
# A Job is deleted once its result is stored. This is for a head that never returns.
_KEPT_SECONDS = 14 * 86400


class Record(NamedTuple):
    key: AttemptKey
    timeout: float | None
    notices: list[str]


def job_name(owner: Owner, key: AttemptKey) -> str:
    likeness = re.sub(r"[^a-z0-9]+", "-", key.action.lower())[:24].strip("-")
    digest = hashlib.sha256(f"{owner.id}/{key.action}".encode()).hexdigest()[:8]
    return f"rayfleet-{likeness}-{digest}-{key.number}"


def job_manifests(launch: Launch, owner: Owner, settings: KubernetesSettings) -> tuple[Object, list[Object]]:
    """The Job, and its Secrets."""
    key, spec, name = launch.key, launch.spec, job_name(owner, launch.key)
    labels = {**owner.labels, JOB_LABEL: name, "rayfleet/action": label_value(key.action)}
    env = {**launch.env, "RAYFLEET_ACTION_ID": key.action, "RAYFLEET_ATTEMPT": str(key.number)}
    template = pods.pod_template(spec, settings, labels, env, name, launch.secrets)
    template["spec"] |= pods.outside_knative(spec) | {"restartPolicy": "Never"}
    notices = pods.notices(spec, settings)
    if launch.same_container:
        notices.append("a pod never starts again, so this is a new container")
    record = {"format": _FORMAT, **key._asdict(), "timeout": spec.timeout, "notices": notices}
    queue = {}
    if settings.queue:
        scheduler = "kai.scheduler/queue" if settings.gpu_sharing == "kai" else "kueue.x-k8s.io/queue-name"
        queue[scheduler] = settings.queue
    job = JOB.manifest(
        {"name": name, "labels": labels | queue, "annotations": {_RECORD: json.dumps(record)}},
        spec={
            "backoffLimit": 0,  # retries are the scheduler's
            "podReplacementPolicy": "Failed",
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template,
        },
    )
    return job, pods.secret_manifests(spec, name, labels, launch.secrets)


def record_of(job: Object, owner: Owner) -> Record | None:
    """None for a Job that only looks like ours, such as someone's copy of one."""
    try:
        data = json.loads(annotations_of(job)[_RECORD])
        record = Record(AttemptKey(data["action"], data["number"]), data["timeout"], data["notices"])
    except (KeyError, ValueError, TypeError):
        return None
    return record if job_name(owner, record.key) == job["metadata"]["name"] else None
