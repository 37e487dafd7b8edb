"""Secrets, encrypted in the store with a key that is kept apart from it."""

import base64
import hmac
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import BaseModel, ConfigDict, ValidationError

from rayfleet.errors import Conflict, InvalidInput, LimitExceeded, NewerFormat, NotFound
from rayfleet.protocol.wire import MOST_SECRET_BYTES, SecretView
from rayfleet.specs.action_types import check_id
from rayfleet.storage.files import replace_file
from rayfleet_actors.head.access.removals import Removals
from rayfleet_actors.head.store.database import Store

_FORMAT = 1  # of a sealed text, which starts with it. The store's migrations change it.
_NONCE_BYTES = 12
_KEY_VARIABLE = "RAYFLEET_SECRET_KEY"
_KEY_FILE = "~/.rayfleet/secret_key"
WHERE_A_KEY_GOES = f"{_KEY_VARIABLE} or {_KEY_FILE}"
GENERATED_KEY = "secrets.key"  # in the keys' folder. One from an earlier head has a further suffix.
_TOKEN_KEY = "attempts.key"  # in the same folder


class NewerSecret(NewerFormat, Conflict):
    """A later release sealed the secret. Like one under another key, it fails only what needs it."""


class _Stored(BaseModel):
    model_config = ConfigDict(hide_input_in_errors=True)

    sealed: str
    updated_at: float


def keys_folder(state: Path) -> Path:
    """Give the folder of the keys that the head made. A head that replaces it needs them with the store."""
    return state / "keys"


def supplied_key() -> bytes | None:
    """Give the user's own key, if the head has one."""
    if supplied := os.environ.get(_KEY_VARIABLE, "").strip():
        return os.fsencode(supplied)
    return _key_in(Path(_KEY_FILE).expanduser())


def _key_in(file: Path) -> bytes | None:
    return (file.read_bytes().strip() or None) if file.exists() else None


def _key_made_in(file: Path) -> bytes:
    """Read a key, or generate it if there is none."""
    if found := _key_in(file):
        return found
    replace_file(file, os.urandom(32).hex().encode(), durable=True)
    return file.read_bytes()


def cipher_from(key: bytes, salt: bytes) -> AESGCM:
    """Make a cipher. The key is stretched, as a supplied key may be a mere passphrase."""
    return AESGCM(Scrypt(salt, length=32, n=2**14, r=8, p=1).derive(key.strip()))


class Secrets:
    def __init__(self, store: Store, state: Path) -> None:
        self.deletions = Removals(self.delete, "The secret is gone")
        self._shelf = store.shelf("secrets")
        self._salts = store.shelf("secret-salt")
        self._generated_key = keys_folder(state) / GENERATED_KEY
        self._token_key = keys_folder(state) / _TOKEN_KEY

    def set(self, name: str, value: str) -> None:
        check_id(name)
        is_unicode = value.encode(errors="replace").decode() == value
        if not value or "\0" in value or not is_unicode:
            raise InvalidInput("A secret must be text, not empty and without NUL; encode a file as base64.")
        if len(value.encode()) > MOST_SECRET_BYTES:
            raise LimitExceeded(f"A secret holds at most {MOST_SECRET_BYTES // 1024} KiB.")
        record = {"sealed": self.seal(value, name), "updated_at": time.time()}
        self._shelf.put(name, record)

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self._find(name) is None]

    def values(self, names: Iterable[str]) -> dict[str, str]:
        values = {}
        for name in names:
            record = self._find(name)
            if record is None:
                raise NotFound(f"There is no secret {name!r}. Set it with: rayfleet secret set {name}")
            values[name] = self.unseal(record.sealed, name)
        return values

    def readable(self, names: Iterable[str]) -> list[str]:
        """Give the values of those that are still there and can be opened."""
        found: list[str] = []
        for name in names:
            with suppress(NotFound, Conflict):
                found += self.values([name]).values()
        return found

    def _find(self, name: str) -> _Stored | None:
        """Load a secret's record. An unreadable one counts as absent, so the user is told to set it again."""
        try:
            return _Stored.model_validate(self._shelf.get(name))
        except ValidationError:
            return None

    def delete(self, name: str) -> None:
        if name not in self._shelf:
            raise NotFound(f"There is no secret {name[:100]!r}. List them with: rayfleet secret ls")
        self._shelf.delete(name)

    def views(self) -> list[SecretView]:
        records = self._shelf.loaded(_Stored.model_validate)
        return [SecretView(name=name, updated_at=record.updated_at) for name, record in records.items()]

    def seal(self, text: str, name: str = "") -> str:
        """Encrypt a text. It is bound to the name, so that one record cannot be passed off as another."""
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, text.encode(), name.encode())
        return f"{_FORMAT}:{base64.b64encode(sealed).decode()}"

    def unseal(self, sealed: str, name: str = "") -> str:
        number = sealed.partition(":")[0]
        if number.isdecimal() and int(number) > _FORMAT:
            raise NewerSecret(f"The secret {name!r}", int(number), _FORMAT)
        for cipher in self._ciphers():
            with suppress(InvalidTag, ValueError):
                data = base64.b64decode(sealed.removeprefix(f"{_FORMAT}:"), validate=True)
                return cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], name.encode()).decode()
        raise Conflict(
            f"The secret {name!r} was stored under another key than the head has now. "
            f"Restore that key ({WHERE_A_KEY_GOES}), or set the secret again. "
            "If this head was restored from a bucket, `rayfleet doctor` says which key it lacks."
        )

    def locked(self) -> list[str]:
        """List the secrets that none of this head's keys opens."""
        names = []
        for name, record in self._shelf.loaded(_Stored.model_validate).items():
            try:
                self.unseal(record.sealed, name)
            except Conflict:
                names.append(name)
        return names

    def _ciphers(self) -> Iterator[AESGCM]:
        yield self._cipher
        yield from self._earlier_ciphers

    @cached_property
    def _cipher(self) -> AESGCM:
        return cipher_from(self.key(), self._salt())

    @cached_property
    def _earlier_ciphers(self) -> list[AESGCM]:
        files = self._generated_key.parent.glob(f"{GENERATED_KEY}.*")
        return [cipher_from(file.read_bytes(), self._salt()) for file in files]

    def _salt(self) -> bytes:
        salt = self._salts.loaded(lambda record: bytes.fromhex(record["hex"])).get("salt")
        if salt is None:  # If it was damaged, the secrets sealed with it have to be set again.
            salt = os.urandom(16)
            self._salts.put("salt", {"hex": salt.hex()})
        return salt

    def key(self) -> bytes:
        """Give the key for new secrets. One is generated if there is none."""
        return supplied_key() or _key_made_in(self._generated_key)

    def token_key(self) -> bytes:
        """Give the key from which tokens are derived. It is apart, as the user may change the other."""
        return _key_made_in(self._token_key)

    def token_for(self, subject: str) -> str:
        """Derive a token that is stored nowhere. This head and its successors always give the same."""
        try:
            return hmac.new(self.token_key(), subject.encode(), "sha256").hexdigest()
        except OSError as error:
            raise Conflict(f"The head cannot keep its key for tokens ({error}). Free some space.") from error
