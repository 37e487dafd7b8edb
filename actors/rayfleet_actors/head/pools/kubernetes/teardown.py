"""Removes a cluster's Jobs and services from Kubernetes. `down` runs it once Ray has stopped."""

import asyncio
import json
from pathlib import Path

from rayfleet.errors import Conflict, FleetError
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.storage.files import replace_file, state_folder
from rayfleet_actors.head.pools.kubernetes.api import (
    AUTOSCALER,
    DEPLOYMENT,
    JOB,
    KNATIVE,
    SECRET,
    SERVICE,
    Api,
)
from rayfleet_actors.head.pools.kubernetes.ownership import OWNER_LABEL, Owner
from rayfleet_actors.head.store.database import HEAD_FOLDER

_FILE = "kubernetes.json"
_FORMAT = 1
_SECONDS = 50


def prepare(head: Path, owner: Owner, settings: KubernetesSettings) -> None:
    record = {"format": _FORMAT, "cluster": owner.cluster, "owner": owner.id, "settings": settings.dump()}
    replace_file(head / _FILE, json.dumps(record).encode())


async def remove_all(api: Api, selector: str) -> None:
    """Goes on past a failure, so that as little as possible is left running."""
    kinds = [JOB, *([KNATIVE] if await api.offers(KNATIVE) else []), DEPLOYMENT, SERVICE, AUTOSCALER, SECRET]
    for result in await asyncio.gather(*(api.delete_all(k, selector) for k in kinds), return_exceptions=True):
        if result:
            raise result


async def _empty(owner: Owner, settings: KubernetesSettings) -> None:
    api = Api(settings)
    async with asyncio.timeout(_SECONDS):
        await remove_all(api, owner.selector)
        others = f"{owner.selector_by_name},{OWNER_LABEL}!={owner.id}"
        kinds = [JOB, DEPLOYMENT, *([KNATIVE] if await api.offers(KNATIVE) else [])]
        if left := [each["metadata"]["name"] for kind in kinds for each in await api.find(kind, others)]:
            raise Conflict(
                f"Left alone, as another cluster named {owner.cluster!r} made them: {', '.join(left[:10])}"
            )


def main() -> None:
    file = state_folder() / HEAD_FOLDER / _FILE
    if not file.exists():  # its scheduler never started
        return
    record = json.loads(file.read_text())
    try:
        asyncio.run(
            _empty(Owner(record["cluster"], record["owner"]), KubernetesSettings.parse(record["settings"]))
        )
    except (FleetError, TimeoutError) as error:
        raise SystemExit(str(error) or "Kubernetes did not answer in time") from None
