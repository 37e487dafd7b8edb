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
    if check.command is not None:
        code, output = await run_to_end(await running.exec(words(check.command)))
        return None if code == 0 else f"exit code {code}" + (f": {output.splitlines()[-1]}" if output else "")
    assert check.port
    reader, writer = await asyncio.open_connection(*await running.address(check.port))
    try:
        if check.path is None:
            return None
        path = quote(check.path.removeprefix("/"), safe="/?&=%:+,@")
        writer.write(f"GET /{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        status = (await reader.readline()).decode(errors="replace").partition(" ")[2].strip()
        return None if status.startswith(("2", "3")) else f"GET /{path} gave {status[:80] or 'no answer'}"
    finally:
        writer.close()


async def until_unhealthy(check: HealthCheck, running: Running, tell: Callable[[bool], None]) -> str:
    """Returns the reason. Until the first success, failures within the start period do not count."""
    lenient_until = (running.started_at or 0) + check.start_period
    failures, pause, patience = 0, 0.1, max(check.interval, _SHORTEST_PATIENCE)
    while True:
        await asyncio.sleep(pause)
        try:
            async with asyncio.timeout(patience):
                problem = await _problem(check, running)
        except TimeoutError:
            problem = f"no answer in {patience:g} s"
        except (OSError, ValueError, FleetError) as error:
            problem = f"nothing listens on port {check.port}" if check.port else str(error)
        if problem and time.time() < lenient_until:
            pause = min(pause * 1.5, check.interval)  # sooner than the interval, to see it come up
            continue
        lenient_until, pause = 0, check.interval
        failures = failures + 1 if problem else 0
        tell(not problem)
        if failures >= check.failures:
            return f"its health check failed {failures} times in a row, last with {problem}"
