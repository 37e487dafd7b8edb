"""Pulls an image: with each log-in that there is, and again while the registry's trouble may pass."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import httpx
import tenacity
from docker import auth
from docker.utils import parse_repository_tag

from rayfleet.specs.units import MIB, format_seconds
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.containers import failures
from rayfleet_actors.agent.launchers.containers.failures import EngineError, EngineFault
from rayfleet_actors.agent.launchers.containers.user_settings import BadSettings, Login, login_for
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread

FIRST_PAUSE = 2.0
LONGEST_PAUSE = 120.0
PATIENCE = 900.0  # after which no new try begins, unless the action is kept running
STALL_SECONDS = 300.0
_T = TypeVar("_T")


class PassingFailure(LaunchFailed):
    """A later pull may succeed."""


class Stalled(PassingFailure):
    def __init__(self) -> None:
        super().__init__(f"nothing came for {format_seconds(STALL_SECONDS)}")


class _Layer(NamedTuple):
    done: int  # bytes
    total: int


async def patiently(job: Job, name: str, attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Repeat a pull after each PassingFailure, and show the last one as the action's reason."""

    def say_why(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        pause = format_seconds(round(state.upcoming_sleep))
        failure = state.outcome.exception()
        job.say(f"pulling {name}: try {state.attempt_number + 1} in {pause}, after {failure}")

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(PassingFailure),
        # The jitter parts the nodes that a registry has turned away together.
        wait=tenacity.wait_exponential(FIRST_PAUSE, LONGEST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE),
        stop=tenacity.stop_never if job.launch.spec.keep_running else tenacity.stop_after_delay(PATIENCE),
        before_sleep=say_why,
        reraise=True,
    )
    try:
        return await retrying(attempt)
    except PassingFailure as error:
        raise LaunchFailed(
            f"cannot pull {name}, after trying for {format_seconds(PATIENCE)}: {error}; if the registry "
            "limits pulls, give the action the secrets REGISTRY_USER and REGISTRY_PASSWORD"
        ) from None


async def pull(job: Job, name: str, socket: str) -> None:
    """Pull with the node's log-in or none, and if that fails, with the action's."""
    repository, _ = parse_repository_tag(name)
    registry = _registry_of(repository)
    given = job.launch.spec.env | job.launch.secrets
    error = await _try(job, name, socket, await _login_of_node(job, registry))
    if error is None:
        return
    trouble = failures.trouble_of_pull(error, repository)
    # A build's log-in is for the registry that it pushes to, and a busy one elsewhere has not asked for it.
    is_for_here = _registry_of(given.get("IMAGE", repository)) == registry
    if "REGISTRY_PASSWORD" in given and (trouble == "denied" or (trouble == "passing" and is_for_here)):
        login = {"username": given.get("REGISTRY_USER", ""), "password": given["REGISTRY_PASSWORD"]}
        second = await _try(job, name, socket, login)
        if second is None:
            return
        second_trouble = failures.trouble_of_pull(second, repository)
        if (trouble, second_trouble) != ("passing", "denied"):  # or else the image may need no log-in
            error, trouble = second, second_trouble
    if trouble == "passing":
        raise PassingFailure(str(error))
    fix = "; check its name, and the action's secrets REGISTRY_USER and REGISTRY_PASSWORD"
    raise LaunchFailed(f"cannot pull {name}: {error}{fix if trouble == 'denied' else ''}")


def _registry_of(repository: str) -> str:
    return str(auth.resolve_index_name(auth.split_repo_name(repository)[0]))


async def _login_of_node(job: Job, registry: str) -> Login | None:
    try:
        return await on_own_thread(lambda _: login_for(registry))
    except BadSettings as error:  # the command too goes on without
        job.notice(f"its image is pulled without the node's log-in, as {error}")
        return None


async def _try(job: Job, name: str, socket: str, login: Login | None) -> EngineError | None:
    """Pull once, and return the error if it is the registry's."""
    try:
        await _request(name, socket, login, lambda progress: job.say(f"pulling {name}: {progress}"))
    except EngineFault as fault:
        raise EngineFault(f"cannot pull {name}: {fault}", fault.status) from None
    except EngineError as error:
        return error
    except TimeoutError:
        raise Stalled from None
    return None


async def _request(name: str, socket: str, login: Login | None, say: Callable[[str], None]) -> None:
    # Not by the SDK, whose pull has no timeout and cannot be cancelled. Hanging up ends it in the engine.
    repository, tag = parse_repository_tag(name)
    wanted = {"fromImage": repository, "tag": tag or "latest"}
    headers = {"X-Registry-Auth": auth.encode_header(login).decode()} if login else {}
    transport = httpx.AsyncHTTPTransport(uds=socket, verify=False)  # no TLS, so no certificates to load
    try:
        async with (
            asyncio.timeout(STALL_SECONDS) as deadline,
            httpx.AsyncClient(transport=transport, timeout=None) as client,
            client.stream("POST", "http://docker/images/create", params=wanted, headers=headers) as answer,
        ):
            if answer.is_error:
                raise failures.refusal(json.loads(await answer.aread())["message"], answer.status_code)
            await _follow(answer.aiter_lines(), say, deadline)
    except (httpx.HTTPError, ValueError) as error:
        raise failures.silence(socket, str(error) or type(error).__name__) from None


async def _follow(lines: AsyncIterator[str], say: Callable[[str], None], deadline: asyncio.Timeout) -> None:
    """Read a pull's stream, and say once a second how far it is. A failure comes in that stream too."""
    layers: dict[str, _Layer] = {}
    latest: dict[str, Any] = {}
    said_at = 0.0
    async for line in lines:
        item = json.loads(line.strip() or "{}")
        if "error" in item or "errorDetail" in item:
            raise failures.refusal(item.get("error") or item["errorDetail"].get("message", ""), 500)
        layer = item.get("id", "")
        if item == latest.get(layer):  # containerd's store repeats a layer's state while nothing moves
            continue
        latest[layer] = item
        deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
        _note_progress(layers, item)
        if layers and time.monotonic() - said_at >= 1:
            said_at = time.monotonic()
            done = sum(layer.done for layer in layers.values())
            total = sum(layer.total for layer in layers.values())
            say(f"{done / MIB:.0f} of {total / MIB:.0f} MiB")


def _note_progress(layers: dict[str, _Layer], item: dict[str, Any]) -> None:
    name = item.get("id", "")
    detail = item.get("progressDetail") or {}
    if item.get("status") == "Downloading" and detail.get("total", 0) > 0:
        layers[name] = _Layer(detail.get("current", 0), detail["total"])
    elif name in layers:  # any later step means that its download is over
        layers[name] = layers[name]._replace(done=layers[name].total)
