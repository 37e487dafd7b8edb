"""Removes a cluster's Jobs and services from Kubernetes. `down` runs it once Ray has stopped."""

import asyncio
from pathlib import Path

from rayfleet.errors import Conflict, FleetError
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.storage.files import state_folder
from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes.api import (
    AUTOSCALER,
    DEPLOYMENT,
    JOB,
    KNATIVE,
    SECRET,
    SERVICE,
    Api,
    Kind,
)
from rayfleet_actors.head.pools.kubernetes.ownership import OWNER_LABEL, Owner
from rayfleet_actors.head.store.database import HEAD_FOLDER

_FILE = "kubernetes.json"
_FORMAT = Format("record of the Kubernetes pool")
_SECONDS = 50


def prepare(head: Path, owner: Owner, settings: KubernetesSettings) -> None:
    """Write down what `main` needs, as it runs without a scheduler."""
    _FORMAT.write(head / _FILE, {"cluster": owner.cluster, "owner": owner.id, "settings": settings.dump()})


def owner_id(head: Path) -> str | None:
    """Give the owner's id as `prepare` last wrote it, if it has."""
    file = head / _FILE
    return str(_FORMAT.read(file)["owner"]) if file.exists() else None


async def remove_all(api: Api, selector: str) -> None:
    """Delete all that matches. It goes on past a failure, so that as little as possible is left running."""
    kinds = [*await _running_kinds(api), SERVICE, AUTOSCALER, SECRET]
    deletions = [api.delete_all(kind, selector) for kind in kinds]
    for error in await asyncio.gather(*deletions, return_exceptions=True):
        if error:
            raise error


async def _running_kinds(api: Api) -> list[Kind]:
    return [JOB, DEPLOYMENT, KNATIVE] if await api.offers(KNATIVE) else [JOB, DEPLOYMENT]


async def _empty(owner: Owner, settings: KubernetesSettings) -> None:
    api = Api(settings)
    async with asyncio.timeout(_SECONDS):
        await remove_all(api, owner.selector)
        namesakes = f"{owner.selector_by_name},{OWNER_LABEL}!={owner.id}"
        left = []
        for kind in await _running_kinds(api):
            left += [each["metadata"]["name"] for each in await api.find(kind, namesakes)]
    if left:
        names = ", ".join(left[:10])
        raise Conflict(f"Left alone, as another cluster named {owner.cluster!r} made them: {names}")


def main() -> None:
    file = state_folder() / HEAD_FOLDER / _FILE
    if not file.exists():  # its scheduler never started
        return
    try:
        record = _FORMAT.read(file)
        owner = Owner(record["cluster"], record["owner"])
        asyncio.run(_empty(owner, KubernetesSettings.from_store(record["settings"])))
    except (FleetError, TimeoutError) as error:
        raise SystemExit(str(error) or "Kubernetes did not answer in time") from None
