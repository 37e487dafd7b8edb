"""`code` from a URL, signed afresh where its link has expired."""

import asyncio
import re
import tempfile
from collections.abc import Mapping
from functools import cache, partial
from ssl import SSLContext
from typing import IO
from urllib.parse import unquote, urlsplit

import httpx
import tenacity

from rayfleet.errors import FleetError, require_extra
from rayfleet.specs.units import MIB, format_mib
from rayfleet.storage import buckets
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.workspace.archives import MOST_CODE_BYTES, in_thread, lift_only_folder, unpack
from rayfleet_actors.protocol.messages import Launch

PAUSES = (0.5, 2.0, 8.0)  # between tries, after a broken connection or a server's error
_GCS_PART_BYTES = 32 * MIB
_BUCKET_HOSTS = {
    "s3": re.compile(r"(?:(.+)\.)?s3(?:[.-][a-z0-9.-]+)?\.amazonaws\.com(?:\.cn)?"),
    "gs": re.compile(r"(?:(.+)\.)?storage\.googleapis\.com"),
}


class _Refused(LaunchFailed):
    """The server refused the link, as it does an expired one: S3 with 403, and GCS with 400."""


class _Passing(LaunchFailed):
    """The download failed in a way that another try may not."""


def _shown(url: str) -> str:
    """Return a URL for a message, without its password or signature."""
    without_query = re.split(r"[?#]", url)[0]
    return re.sub(r"//[^/]*@", "//", without_query)[:300]


@cache
def _certificates() -> SSLContext:
    return httpx.create_ssl_context()


async def _client() -> httpx.AsyncClient:
    return httpx.AsyncClient(verify=await asyncio.to_thread(_certificates), follow_redirects=True, timeout=60)


async def _write(file: IO[bytes], data: bytes, url: str, most_bytes: int) -> None:
    if file.tell() + len(data) > most_bytes:
        raise LaunchFailed(f"{_shown(url)} is over {format_mib(most_bytes // MIB)}, more than a node takes")
    await asyncio.to_thread(file.write, data)


async def download(url: str, file: IO[bytes], most_bytes: int) -> None:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(_Passing),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(1 + len(PAUSES)),
        reraise=True,
    )
    async with await _client() as client:
        await retrying(_download_once, client, url, file, most_bytes)


async def _download_once(client: httpx.AsyncClient, url: str, file: IO[bytes], most_bytes: int) -> None:
    file.seek(0)
    file.truncate()
    try:
        async with client.stream("GET", url) as answer:
            if not answer.is_success:
                raise _error_for(answer, url)
            async for data in answer.aiter_bytes(MIB):
                await _write(file, data, url, most_bytes)
    except httpx.InvalidURL:
        raise LaunchFailed(f"{_shown(url)} is not a valid URL") from None
    except httpx.HTTPError as error:
        raise _Passing(f"cannot fetch {_shown(url)}: {error or type(error).__name__}") from None


def _error_for(answer: httpx.Response, url: str) -> LaunchFailed:
    problem = f"{_shown(url)} answered {answer.status_code} {answer.reason_phrase}"
    if answer.status_code in (400, 401, 403, 410):
        return _Refused(problem)
    if answer.is_server_error or answer.status_code == 429:
        return _Passing(problem)
    return LaunchFailed(problem)


def bucket_address(url: str) -> str | None:
    """Return the s3:// or gs:// name of what a signed link of those services points to."""
    parts = urlsplit(url)
    if "signature=" not in parts.query.lower():
        return None
    for scheme, pattern in _BUCKET_HOSTS.items():
        if match := pattern.fullmatch(parts.hostname or ""):
            bucket = match[1] or ""  # or else it is the first part of the path
            path = (bucket + unquote(parts.path)).removeprefix("/")
            return f"{scheme}://{path}"
    return None


def _sign_for_s3(address: str, env: Mapping[str, str]) -> str:
    """Sign a link to an object, with the action's own keys if it has any, else with the node's."""
    bucket, _, name = address.partition("://")[2].partition("/")
    keys = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    session = require_extra("boto3", "aws").Session(**{key.lower(): env.get(key) for key in keys})
    settings = require_extra("botocore.config", "aws").Config(signature_version="s3v4", connect_timeout=10)
    connect = partial(session.client, "s3", config=settings)
    try:
        client = connect()
        try:
            answer = client.head_bucket(Bucket=bucket)
        except client.exceptions.ClientError as error:
            answer = error.response  # even a refusal names the region, which a signature must
        if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
            client = connect(region_name=region)
        return str(client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": name}))
    except Exception as error:  # botocore's errors share no base
        raise LaunchFailed(f"cannot read {address}: {error}") from None


async def _from_bucket(address: str, file: IO[bytes], env: Mapping[str, str]) -> None:
    if address.lower().startswith("s3://"):
        link = await asyncio.to_thread(_sign_for_s3, address, env)
        return await download(link, file, MOST_CODE_BYTES)
    while True:
        # Each part begins with the last byte of the one before, as a range past the end is an error.
        start = file.seek(max(0, file.tell() - 1))
        try:
            part = await asyncio.to_thread(buckets.read, address, start, _GCS_PART_BYTES)
        except FleetError as error:
            raise LaunchFailed(str(error).removesuffix(buckets.ADVICE)) from None
        await _write(file, part, address, MOST_CODE_BYTES)
        if len(part) < _GCS_PART_BYTES:
            return


async def _ask_signer(signer: str, url: str, action: str) -> str:
    try:
        async with await _client() as client:
            answer = await client.post(signer, json={"url": url, "action": action})
        if answer.is_success:
            return str(answer.json()["url"])
        problem = f"answered {answer.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = f"cannot be reached ({error})"
    except (ValueError, KeyError, TypeError):
        problem = 'did not answer with {"url": ...}'
    raise LaunchFailed(f"its link has expired, and the code_signer {_shown(signer)} {problem}")


async def _fetch(launch: Launch, url: str, signer: str | None, file: IO[bytes]) -> None:
    env = launch.spec.env | launch.secrets
    if not url.lower().startswith("http"):
        return await _from_bucket(url, file, env)
    try:
        await download(url, file, MOST_CODE_BYTES)
    except _Refused as refusal:
        if signer:
            link = await _ask_signer(signer, url, launch.key.action)
            await download(link, file, MOST_CODE_BYTES)
        elif address := bucket_address(url):
            await _from_bucket(address, file, env)
        else:
            fix = "if the link has expired, give a new one or set provider.fleet.code_signer"
            raise LaunchFailed(f"{refusal}; {fix}") from None


async def fetch_archive(launch: Launch, folder: str, signer: str | None) -> None:
    """Download the action's code and unpack it in the folder."""
    assert launch.spec.code
    with tempfile.TemporaryFile(dir=folder) as file:
        await _fetch(launch, launch.spec.code, signer, file)
        await in_thread(partial(unpack, file, folder))
    lift_only_folder(folder)
