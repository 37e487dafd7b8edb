"""Posts events to a URL, in order and at least once."""

import asyncio
import hashlib
import hmac
import json

import httpx

from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.views import EventView
from rayfleet.specs.publishing import WebhookSettings
from rayfleet_actors.head.publishing.outbox import Health, Outbox
from rayfleet_actors.head.publishing.producer import Producer
from rayfleet_actors.head.runtime import Runtime

_TIMEOUT = 15


async def post_events(
    runtime: Runtime, settings: WebhookSettings, outbox: Outbox, instead_of: tuple[Outbox, Producer] | None
) -> None:
    """With `instead_of`, only what Kafka has not delivered, and only while it is down."""
    health = Health(runtime, "webhook")
    async with httpx.AsyncClient(timeout=_TIMEOUT) as client:
        while True:
            if instead_of:
                outbox.advance(instead_of[0].delivered)
                if not instead_of[1].health.down:
                    await asyncio.sleep(1)
                    continue
            if not (pending := await outbox.pending()):
                continue
            try:
                await _post(runtime, client, settings, pending)
            except (httpx.HTTPError, httpx.InvalidURL, FleetError) as error:
                await health.failed(error)
            else:
                outbox.advance(pending[-1]["number"])
                health.succeeded()


async def _post(
    runtime: Runtime, client: httpx.AsyncClient, settings: WebhookSettings, events: list[EventView]
) -> None:
    body, headers = json.dumps({"events": events}).encode(), {"content-type": "application/json"}
    if settings.secret:
        key = runtime.secrets.values([settings.secret])[settings.secret].encode()
        headers["x-rayfleet-signature"] = "sha256=" + hmac.new(key, body, hashlib.sha256).hexdigest()
    # Streamed, so that an answer of any size is never read.
    async with client.stream("POST", settings.url, content=body, headers=headers) as response:
        if not response.is_success:  # not `raise_for_status`, whose message has the URL, which may hold a key
            raise Unavailable(f"the webhook answered {response.status_code}")
