"""Posts events to a URL, in order and at least once."""

import asyncio
import hashlib
import hmac
import json
from collections.abc import Callable
from typing import NamedTuple

import httpx

from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.views import EventView
from rayfleet.specs.publishing import WebhookSettings
from rayfleet_actors.head.publishing.health import Health, retrying
from rayfleet_actors.head.publishing.outbox import Outbox
from rayfleet_actors.head.runtime import Runtime

_TIMEOUT = 15
_STANDBY_SECONDS = 1
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, FleetError, TimeoutError)


class Primary(NamedTuple):
    """Kafka's feed of events, for a webhook that only stands in for it."""

    outbox: Outbox
    is_down: Callable[[], bool]


class Webhook:
    """Posts every event; or with `instead_of`, those that Kafka has not delivered, while it is down."""

    def __init__(
        self, runtime: Runtime, settings: WebhookSettings, outbox: Outbox, instead_of: Primary | None
    ) -> None:
        self._runtime = runtime
        self._settings = settings
        self._outbox = outbox
        self._instead_of = instead_of
        self._health = Health(runtime, "webhook", "check its server and provider.fleet.webhook")

    async def run(self) -> None:
        async with httpx.AsyncClient(timeout=None) as client:
            while True:
                await retrying(*_FAILURES)(self._post_pending, client)

    async def _post_pending(self, client: httpx.AsyncClient) -> None:
        if self._instead_of:
            self._outbox.advance(self._instead_of.outbox.delivered)
            if not self._instead_of.is_down():
                await asyncio.sleep(_STANDBY_SECONDS)
                return
        if pending := await self._outbox.pending():
            with self._health.judged():
                async with asyncio.timeout(_TIMEOUT):  # the client's own would be for each read
                    await self._post(client, pending)
            self._outbox.advance(pending[-1]["number"])

    async def _post(self, client: httpx.AsyncClient, events: list[EventView]) -> None:
        body = json.dumps({"events": events}).encode()
        headers = {"content-type": "application/json"}
        if secret := self._settings.secret:
            key = self._runtime.secrets.values([secret])[secret].encode()
            headers["x-rayfleet-signature"] = "sha256=" + hmac.new(key, body, hashlib.sha256).hexdigest()
        # The answer is streamed and never read, so it may be of any size.
        async with client.stream("POST", self._settings.url, content=body, headers=headers) as response:
            # The message of `raise_for_status` would give away the URL, which may contain a key.
            if not response.is_success:
                raise Unavailable(f"the webhook answered {response.status_code}")
