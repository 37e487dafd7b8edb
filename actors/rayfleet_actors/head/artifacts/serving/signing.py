"""URLs that allow one method on one object, for a while."""

import hmac
import secrets
import time
from collections.abc import Callable
from typing import Literal
from urllib.parse import parse_qsl

from rayfleet.errors import Unauthorized
from rayfleet.storage.manifests import DIGEST
from rayfleet.storage.repository import FILES_PATH

Method = Literal["GET", "PUT"]

URL_SECONDS = 3600


class Signer:
    """Its key is never stored, so its URLs end with its process. Transfers then ask for new ones."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._key = secrets.token_bytes(32)
        self._clock = clock

    def target(self, method: Method, digest: str, size: int) -> str:
        expires = str(int(self._clock()) + URL_SECONDS)
        signature = self._signature(method, digest, str(size), expires)
        return f"{FILES_PATH}{digest}?size={size}&expires={expires}&signature={signature}"

    def check(self, method: str, path: str, query: bytes) -> tuple[str, int]:
        """Give the digest and the size that a request was allowed. Raises Unauthorized."""
        digest = path.removeprefix(FILES_PATH)
        fields = dict(parse_qsl(query[:1000].decode("latin-1")))
        size = fields.get("size", "")
        expires = fields.get("expires", "")
        expected = self._signature(method, digest, size, expires)
        is_signed = hmac.compare_digest(expected.encode(), fields.get("signature", "").encode())
        if not is_signed or not DIGEST.fullmatch(digest):
            raise Unauthorized("This URL was not made for this request by the scheduler that runs now.")
        if int(expires) < self._clock():
            raise Unauthorized("This URL has expired.")
        return digest, int(size)

    def _signature(self, *fields: str) -> str:
        return hmac.new(self._key, ascii(fields).encode(), "sha256").hexdigest()
