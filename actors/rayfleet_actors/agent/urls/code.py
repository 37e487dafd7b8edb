"""`code` from a URL, signed afresh where its link has expired, and lists of requirements."""

import asyncio
import io
import re
import tempfile
import threading
from collections.abc import Mapping
from functools import partial
from typing import IO
from urllib.parse import unquote, urlsplit

import httpx

from rayfleet.errors import FleetError
from rayfleet.specs.units import MIB, format_mib
from rayfleet.storage import web
from rayfleet.storage.keys import own_variables
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.urls.fetching import Fetcher
from rayfleet_actors.agent.urls.readers import UNKNOWN, Bucket, Link, Opener, Reader, ThroughHead
from rayfleet_actors.agent.workspace.archives import MOST_CODE_BYTES, lift_only_folder, unpack
from rayfleet_actors.protocol.messages import Head, Launch
from rayfleet_actors.protocol.sources import RemoteFile

_BUCKET_HOSTS = {
    "s3": re.compile(r"(?:(.+)\.)?s3(?:[.-][a-z0-9.-]+)?\.amazonaws\.com(?:\.cn)?"),
    "gs": re.compile(r"(?:(.+)\.)?storage\.googleapis\.com"),
}
# A link is not looked up first, as some are good for one request.
_UNSEEN = RemoteFile("", UNKNOWN, "", 0)


async def fetch_archive(launch: Launch, folder: str, signer: str | None, head: Head) -> None:
    """Download the action's code and unpack it in the folder."""
    assert launch.spec.code
    with tempfile.TemporaryFile(dir=folder) as file:
        await _fetch(launch, launch.spec.code, signer, head, file)
        await on_own_thread(partial(unpack, file, folder))
    lift_only_folder(folder)


async def read_small(url: str, most_bytes: int) -> bytes:
    content = io.BytesIO()
    try:
        await on_own_thread(partial(_download, Link(url), url, content, most_bytes))
    except FleetError as error:
        raise LaunchFailed(str(error)) from None
    return content.getvalue()


async def _fetch(launch: Launch, url: str, signer: str | None, head: Head, file: IO[bytes]) -> None:
    env = launch.spec.env | launch.secrets
    if not url.lower().startswith("http"):
        return await _from_bucket(url, env, head, file)
    try:
        await _save(Link(url), url, file)
    except web.Refused as refusal:
        if signer:
            link = await _ask_signer(signer, url, launch.key.action)
            await _save(Link(link), link, file)
        elif address := bucket_address(url):
            await _from_bucket(address, env, head, file)
        else:
            fix = "if the link has expired, give a new one or set provider.fleet.code_signer"
            raise LaunchFailed(f"{refusal}; {fix}") from None


async def _from_bucket(url: str, env: Mapping[str, str], head: Head, file: IO[bytes]) -> None:
    """Read through the head. If that fails, the node may have a role that the head lacks."""
    keys = own_variables(url, env)
    try:
        await _save(Bucket(url, ThroughHead(url, keys, head)), url, file)
    except LaunchFailed:
        raise
    except FleetError as refusal:
        try:
            await _save(Bucket(url, await asyncio.to_thread(_as_this_node, url, keys)), url, file)
        except LaunchFailed:
            raise
        except FleetError:
            raise refusal from None


async def _save(reader: Reader, url: str, file: IO[bytes]) -> None:
    await on_own_thread(partial(_download, reader, url, file, MOST_CODE_BYTES))


def _as_this_node(url: str, keys: Mapping[str, str]) -> Opener:
    # Imported late, as they load obstore.
    from rayfleet.storage.connections import Access
    from rayfleet.storage.opening import open_bucket
    from rayfleet.storage.sources import BucketSource, split, ways_in

    bucket = split(url)[0]
    signed_in, public = ways_in(keys, Access())
    # Unsigned, since a node reads for itself, and its role may not be one that can sign.
    own = open_bucket(bucket, signed_in, direct=False) if signed_in else None
    return BucketSource(url, own, open_bucket(bucket, public))


def _download(reader: Reader, url: str, file: IO[bytes], most_bytes: int, cancelled: threading.Event) -> None:
    def check_size(size: int) -> None:
        if size > most_bytes:
            raise LaunchFailed(
                f"{web.shown(url)} is over {format_mib(most_bytes // MIB)}, more than a node takes"
            )

    def write(offset: int, data: bytes) -> None:
        check_size(offset + len(data))
        file.seek(offset)
        file.write(data)

    file.seek(0)
    with Fetcher(reader, cancelled) as fetcher:
        found = _UNSEEN if isinstance(reader, Link) else fetcher.files()[0][0]
        if found.name:
            raise LaunchFailed(
                f"{url} is a folder; name a zip or tar archive, or give the folder in `inputs`"
            )
        check_size(found.size)
        fetcher.run([partial(fetcher.copy, found, 0, found.size, write)])
    file.truncate()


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


async def _ask_signer(signer: str, url: str, action: str) -> str:
    try:
        certificates = await asyncio.to_thread(web.certificates)
        async with httpx.AsyncClient(verify=certificates, follow_redirects=True, timeout=60) as client:
            answer = await client.post(signer, json={"url": url, "action": action})
        if answer.is_success:
            return str(answer.json()["url"])
        problem = f"answered {answer.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = f"cannot be reached ({error})"
    except (ValueError, KeyError, TypeError):
        problem = 'did not answer with {"url": ...}'
    raise LaunchFailed(f"its link has expired, and the code_signer {web.shown(signer)} {problem}")
