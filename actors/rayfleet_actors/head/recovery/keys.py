"""Keeps the head's keys in its store, wrapped, so that they reach the bucket with it and never in the clear.

They are wrapped under the user's secret key if there is one, and else under the cluster's token. Each head
writes one entry. An earlier head's is dropped only once all its keys are in this head's.
"""

import base64
import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag

from rayfleet.storage.files import replace_file
from rayfleet.storage.versions import Format, from_known_fields
from rayfleet_actors.head.access.secrets import (
    GENERATED_KEY,
    WHERE_A_KEY_GOES,
    cipher_from,
    keys_folder,
    supplied_key,
)
from rayfleet_actors.head.store.database import Store

SHELF = "wrapped-keys"
_FORMAT = Format("record of wrapped keys")
_NONCE_BYTES = 12
_SALT_BYTES = 16
_TLS_KEY = "tls.key"


@dataclass(frozen=True)
class Wrapped:
    sealed: str
    digests: dict[str, str]  # of each file, by name
    under_token: bool
    missed_since: float | None = None  # when a head first failed to unwrap it

    @classmethod
    def load(cls, record: object) -> "Wrapped":
        return from_known_fields(cls, _FORMAT.upgrade(record, "in the store"))

    def dump(self) -> dict[str, Any]:
        return _FORMAT.stamp(asdict(self))

    @property
    def has_certificate(self) -> bool:
        return _TLS_KEY in self.digests

    @property
    def remedy(self) -> str:
        if self.under_token:
            return "run `rayfleet up` with the token (~/.ray/auth_token) that brought the earlier head up"
        return f"give this head the earlier head's secret key ({WHERE_A_KEY_GOES}) and run `rayfleet up`"


class Keys:
    def __init__(self, head: Path, token: str, epoch_id: str) -> None:
        self._folder = keys_folder(head)
        self._token = token.strip().encode()
        self._epoch_id = epoch_id
        self._unwrapped: set[str] = set()

    def unwrap(self, entries: Mapping[str, object]) -> None:
        """Put the keys of earlier heads in place, as far as they can be unwrapped."""
        for epoch_id, record in entries.items():
            if epoch_id == self._epoch_id:
                continue
            with suppress(ValueError, TypeError):  # an unreadable entry stays as it is
                files = self._opened(Wrapped.load(record))
                if files is not None:
                    self._place(files)
                    self._unwrapped.add(epoch_id)

    def _opened(self, wrapped: Wrapped) -> dict[str, bytes] | None:
        key = self._token if wrapped.under_token else supplied_key()
        if key is None:
            return None
        data = base64.b64decode(wrapped.sealed)
        salt, rest = data[:_SALT_BYTES], data[_SALT_BYTES:]
        try:
            plain = cipher_from(key, salt).decrypt(rest[:_NONCE_BYTES], rest[_NONCE_BYTES:], None)
        except InvalidTag:
            return None
        return {Path(name).name: base64.b64decode(text) for name, text in json.loads(plain).items()}

    def _place(self, files: dict[str, bytes]) -> None:
        """Write the files that this head lacks. One that is in the way is kept under another name."""
        present = self._files()
        for name, content in files.items():
            if content in present.values():
                continue
            # Secrets open with any of the keys, but only one certificate is served: the earlier head's.
            if name == GENERATED_KEY and name in present:
                name = _other_name(name, content)
            elif name in present:
                replace_file(self._folder / _other_name(name, present[name]), present[name], durable=True)
            replace_file(self._folder / name, content, durable=True)

    def _files(self) -> dict[str, bytes]:
        files = [file for file in self._folder.glob("[!.]*") if file.is_file()]
        return {file.name: file.read_bytes() for file in files}

    def wrap(self, store: Store) -> list[Wrapped]:
        """Store this head's keys, and return the entries of earlier heads that it could not unwrap."""
        shelf = store.shelf(SHELF)
        own = self._wrapped(self._files())
        missed = []
        with store.transaction():
            shelf.put(self._epoch_id, own.dump())
            for epoch_id, wrapped in shelf.loaded(Wrapped.load).items():
                if epoch_id == self._epoch_id:
                    continue
                is_here = bool(wrapped.digests) and {*wrapped.digests.values()} <= {*own.digests.values()}
                if is_here or epoch_id in self._unwrapped:
                    shelf.delete(epoch_id)
                else:
                    missed.append(replace(wrapped, missed_since=wrapped.missed_since or time.time()))
                    shelf.put(epoch_id, missed[-1].dump())
        return missed

    def _wrapped(self, files: dict[str, bytes]) -> Wrapped:
        supplied = supplied_key()
        salt = os.urandom(_SALT_BYTES)
        nonce = os.urandom(_NONCE_BYTES)
        plain = json.dumps({name: base64.b64encode(content).decode() for name, content in files.items()})
        sealed = cipher_from(supplied or self._token, salt).encrypt(nonce, plain.encode(), None)
        digests = {name: _digest(content) for name, content in files.items()}
        return Wrapped(base64.b64encode(salt + nonce + sealed).decode(), digests, under_token=not supplied)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _other_name(name: str, content: bytes) -> str:
    return f"{name}.{_digest(content)[:12]}"
