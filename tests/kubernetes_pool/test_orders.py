"""Orders that the pool gets from a head which was restored from an older copy."""

import asyncio
from types import SimpleNamespace

from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet_actors.head.pools.kubernetes.ownership import Owner
from rayfleet_actors.head.pools.kubernetes.pool import Pool
from rayfleet_actors.protocol.messages import AttemptKey, Orders
from rigs.world import World


def test_the_launch_of_an_attempt_whose_job_was_stopped_as_a_stray_is_answered():
    world = World()
    key = AttemptKey("train", 1)
    runtime = SimpleNamespace(scheduler=world.scheduler, config=world.config, spawn=lambda work: work.close())

    async def answer_to_the_launch():
        pool = Pool(runtime, None, Owner("rig", "1"), KubernetesSettings())
        pool._has_answer.set()
        await pool.attach("session", {})
        await pool.apply("session", Orders(stop=[key]))
        pool._find(key)._say(phase="ended", outcome="stopped")
        await pool.poll("session", 0)  # the scheduler does not expect this attempt yet

        await pool.apply("session", Orders(launch=[SimpleNamespace(key=key)]))
        return await pool.poll("session", 0)

    (status,) = asyncio.run(answer_to_the_launch()).attempts
    assert (status.key, status.phase) == (key, "ended")
