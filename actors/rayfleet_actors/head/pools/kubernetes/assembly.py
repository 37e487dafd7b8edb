"""Puts the pool and its services together in a scheduler."""

import secrets

from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes import teardown
from rayfleet_actors.head.pools.kubernetes.api import Api
from rayfleet_actors.head.pools.kubernetes.ownership import Owner
from rayfleet_actors.head.pools.kubernetes.pool import Pool
from rayfleet_actors.head.pools.kubernetes.services import Services
from rayfleet_actors.head.runtime import Runtime


def assemble(runtime: Runtime, settings: KubernetesSettings) -> Services:
    shelf = runtime.scheduler.store.shelf("kubernetes")
    if shelf.get("owner") is None:
        shelf.put("owner", {"id": secrets.token_hex(8)})
    owner = Owner(runtime.config.cluster, shelf.get("owner")["id"])
    api = Api(settings)
    runtime.on_close(api.close)
    teardown.prepare(runtime.state, owner, settings)
    pool = Pool(runtime, api, owner, settings)
    runtime.spawn(pool.run())
    runtime.add_pool("kubernetes", pool)
    return Services(runtime, api, owner, settings, pool.problem)
