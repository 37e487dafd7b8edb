"""An attempt's own health check."""

import asyncio
import time
from collections.abc import Callable
from urllib.parse import quote

from rayfleet.errors import FleetError
from rayfleet.specs.action import HealthCheck
from rayfleet_actors.agent.launchers.launcher import Running
from rayfleet_actors.agent.launchers.process import words
from rayfleet_actors.agent.launchers.streams import run_to_end

_SHORTEST_PATIENCE = 5.0


async def _problem(check: HealthCheck, running: Running) -> str | None:
    if check.command is None:
        return await _problem_of_port(check, running)
    code, output = await run_to_end(await running.exec(words(check.command)))
    if code == 0:
        return None
    return f"exit code {code}: {output.splitlines()[-1]}" if output else f"exit code {code}"


async def _problem_of_port(check: HealthCheck, running: Running) -> str | None:
    assert check.port
    reader, writer = await asyncio.open_connection(*await running.address(check.port))
    try:
        if check.path is None:
            return None
        path = quote(check.path.removeprefix("/"), safe="/?&=%:+,@")
        writer.write(f"GET /{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        first_line = await reader.readline()
        status = first_line.decode(errors="replace").partition(" ")[2].strip()
        return None if status.startswith(("2", "3")) else f"GET /{path} gave {status[:80] or 'no answer'}"
    finally:
        writer.close()


async def _check_once(check: HealthCheck, running: Running) -> str | None:
    patience = max(check.interval, _SHORTEST_PATIENCE)
    try:
        async with asyncio.timeout(patience):
            return await _problem(check, running)
    except TimeoutError:
        return f"no answer in {patience:g} s"
    except (OSError, ValueError, FleetError) as error:
        return f"nothing listens on port {check.port}" if check.port else str(error)


async def until_unhealthy(
    check: HealthCheck, running: Running, began: float, tell: Callable[[bool], None]
) -> str:
    """Check an attempt until it has failed too often, and return the reason.

    Until the first success, failures within the start period do not count. `began` is a monotonic time.
    """
    lenient_until = began + check.start_period
    failures = 0
    pause = 0.1
    while True:
        await asyncio.sleep(pause)
        problem = await _check_once(check, running)
        if problem and time.monotonic() < lenient_until:
            pause = min(pause * 1.5, check.interval)  # sooner than the interval, to see it come up
            continue
        lenient_until = 0
        pause = check.interval
        failures = failures + 1 if problem else 0
        tell(not problem)
        if failures >= check.failures:
            return f"its health check failed {failures} times in a row, last with {problem}"
