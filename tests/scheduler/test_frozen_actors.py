"""An actor is taken for frozen only if one and the same process stays silent."""

import asyncio

import pytest

from rayfleet.errors import Unavailable
from rayfleet_actors.ray import _ray, frozen
from rayfleet_actors.ray.frozen import Frozen, unless_frozen

PROCESS = ("node", 100)


async def hang():
    await asyncio.Event().wait()


async def refuse():
    raise Unavailable("failed to connect to all addresses")


def ask_while_ray_lists(monkeypatch, processes, ask, seconds=0.05):
    """Ray lists these processes in turn, and then the last for ever."""
    listings = iter(processes)
    monkeypatch.setattr(_ray, "process_of", lambda actor: next(listings, processes[-1]))
    monkeypatch.setattr(frozen, "_PAUSE_SECONDS", 0.001)
    return asyncio.run(unless_frozen("actor", ask, seconds))


@pytest.mark.parametrize("ask", [hang, refuse])
def test_a_process_whose_calls_hang_or_keep_failing_is_frozen(monkeypatch, ask):
    with pytest.raises(Frozen):
        ask_while_ray_lists(monkeypatch, [PROCESS], ask)


@pytest.mark.parametrize("successor", [None, ("node", 101)])
def test_an_actor_that_restarts_is_not_frozen(monkeypatch, successor):
    with pytest.raises(Unavailable, match="failed to connect"):
        ask_while_ray_lists(monkeypatch, [PROCESS, successor], refuse, seconds=60)


def test_an_actor_that_is_starting_may_take_longer(monkeypatch):
    assert ask_while_ray_lists(monkeypatch, [None], lambda: asyncio.sleep(0.1, "hello")) == "hello"
