"""Puts the pool and its services together in a scheduler."""

import logging
import secrets
from dataclasses import asdict, dataclass

from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes import teardown
from rayfleet_actors.head.pools.kubernetes.api import Api
from rayfleet_actors.head.pools.kubernetes.ownership import Owner
from rayfleet_actors.head.pools.kubernetes.pool import Pool
from rayfleet_actors.head.pools.kubernetes.services import Services
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.stored import Reader, Unreadable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Identity:
    id: str


_FORMAT = Format("identity on Kubernetes")
_READER = Reader(_FORMAT, _Identity)


def start(runtime: Runtime) -> Services | None:
    """Add the pool, if the cluster file has one, and give its services."""
    settings = runtime.config.settings.kubernetes
    if settings is None:
        return None
    owner = Owner(runtime.config.cluster, _owner_id(runtime))
    api = Api(settings)
    runtime.on_close(api.close)
    teardown.prepare(runtime.state, owner, settings)
    pool = Pool(runtime, api, owner, settings)
    runtime.spawn(pool.run())
    runtime.add_pool("kubernetes", pool)
    return Services(runtime, api, owner, settings, pool.problem)


def _owner_id(runtime: Runtime) -> str:
    """Give the id on all that this cluster makes. With any other, no Job would be found again."""
    shelf = runtime.scheduler.store.shelf("kubernetes")
    if not shelf.keys():
        shelf.put("owner", _FORMAT.stamp(asdict(_Identity(secrets.token_hex(8)))))
    try:
        return _READER.load(shelf.get("owner"), f"of {runtime.config.cluster}").id
    except Unreadable as error:
        logger.error("%s", error)
        if copy := teardown.owner_id(runtime.state):
            return copy
        raise
