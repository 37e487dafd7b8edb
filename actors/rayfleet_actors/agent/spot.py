"""Learns from the cloud's metadata server that this machine is about to be taken back."""

import asyncio
from contextlib import suppress

import httpx

from rayfleet.protocol.catalog import NoticeSource

# EC2 gives two minutes; GCE gives 30 seconds, during which the machine is already shutting down.
SECONDS_BETWEEN = {"aws": 5.0, "gcp": 1.0}


async def _ask_ec2(client: httpx.AsyncClient) -> str | None:
    token = await client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    headers = {"X-aws-ec2-metadata-token": token.text} if token.is_success else {}
    answer = await client.get("/latest/meta-data/spot/instance-action", headers=headers)
    if not answer.is_success:
        return None
    notice = answer.json()
    return f"EC2 will {notice['action']} this spot instance at {notice['time']}"


async def _ask_gce(client: httpx.AsyncClient) -> str | None:
    answer = await client.get("/computeMetadata/v1/instance/preempted", headers={"Metadata-Flavor": "Google"})
    return "GCE is preempting this VM" if answer.is_success and answer.text.strip() == "TRUE" else None


async def wait_for_notice(source: NoticeSource) -> str:
    ask = _ask_ec2 if source.style == "aws" else _ask_gce
    # No proxy, and no certificates to load: the server is on this machine's own link, over plain HTTP.
    async with httpx.AsyncClient(base_url=source.url, trust_env=False, verify=False, timeout=2) as client:
        while True:
            with suppress(httpx.HTTPError, ValueError, KeyError, TypeError):
                if notice := await ask(client):
                    return notice
            await asyncio.sleep(SECONDS_BETWEEN[source.style])
