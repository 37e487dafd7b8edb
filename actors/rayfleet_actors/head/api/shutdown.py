"""What `down` asks of the scheduler before it saves the head."""

import asyncio
from contextlib import suppress

from fastapi import Request, Response

from rayfleet.errors import Unavailable
from rayfleet.protocol.views import LIVE_STATES
from rayfleet_actors.head.api.context import runtime_of, scheduler_of
from rayfleet_actors.head.api.guard import guarded_router, needs

router = guarded_router(tags=["cluster"])
_COPY_SECONDS = 20


@router.post("/v1/shutdown", status_code=204)
@needs("admin")
async def shut_down(request: Request) -> Response:
    """Stop every live action, and accept nothing new for a few minutes. `down` repeats it while it waits."""
    runtime = runtime_of(request)
    runtime.scheduler.shut_down()
    if not runtime.scheduler.actions(LIVE_STATES, limit=1):
        # The backup that follows has everything too, so a bucket that does not answer need not hold it up.
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_COPY_SECONDS):
                await runtime.logs_copied()
                await runtime.copied()
    return Response(status_code=204)


@router.delete("/v1/shutdown", status_code=204)
@needs("admin")
async def reopen(request: Request) -> Response:
    """Accept work again, after a `down` that gave up. What it has stopped stays stopped."""
    scheduler_of(request).reopen()
    return Response(status_code=204)
