"""Who may use the API: the cluster's own token, and one for each person or CI job."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import TypeAdapter

from rayfleet.errors import LimitExceeded, NotFound, Unauthorized
from rayfleet.protocol.wire import NewTokenView, Role, TokenView
from rayfleet_actors.head.access.removals import Removals
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.protocol.gateway import token_digest

MOST_TOKENS = 1000
_STORED = TypeAdapter(TokenView)


class Caller(NamedTuple):
    user: str | None  # None for the cluster's own token
    role: Role


OWNER = Caller(None, "admin")


class Tokens:
    """Makes, checks and revokes tokens. Only digests are kept, which need no salt as tokens are random."""

    def __init__(self, store: Store, cluster_token: str | None, fingerprint: str | None = None) -> None:
        self.on_change: list[Callable[[], object]] = []
        self.revocations = Removals(self.revoke, "The token is refused")
        self._shelf = store.shelf("tokens")
        self._by_digest = self._shelf.loaded(_STORED.validate_python)  # an unreadable one admits nobody
        self._own = _digest(cluster_token.strip()) if cluster_token else None
        self._lent: dict[str, Caller] = {}  # by digest
        # Tells the SDK which self-signed certificate to trust.
        self._suffix = f".sha256-{fingerprint}" if fingerprint else ""

    def identify(self, token: str) -> Caller:
        digest = _digest(token)
        if token and digest == self._own:
            return OWNER
        if caller := self._lent.get(digest):
            return caller
        if (view := self._by_digest.get(digest)) is None:
            cause = "The token is unknown or was revoked" if token else "No token was sent"
            raise Unauthorized(f"{cause}. Set RAYFLEET_TOKEN to one from `rayfleet token create`.")
        if _expired(view):
            raise Unauthorized("The token has expired. Ask an admin for a new one: rayfleet token create")
        return Caller(view["user"], view["role"])

    @contextmanager
    def lent(self, user: str | None) -> Iterator[str]:
        """Make a token for one request of this user's action. It is never stored, and never leaves the head.

        It is no admin's, or an action could make itself a token that outlives it.
        """
        token = os.urandom(24).hex()
        self._lent[_digest(token)] = Caller(user, self._role_of_actions(user))
        try:
            yield token
        finally:
            del self._lent[_digest(token)]

    def _role_of_actions(self, user: str | None) -> Role:
        if user is None:
            return "submit"
        views = self._by_digest.values()
        roles = {view["role"] for view in views if view["user"] == user and not _expired(view)}
        if not roles:
            raise Unauthorized(
                f"This action connects as {user}, who has no valid token. "
                "Ask an admin for one: rayfleet token create"
            )
        return "read-only" if roles == {"read-only"} else "submit"

    def create(self, user: str, role: Role, expires_in: float | None = None) -> NewTokenView:
        self._remove([digest for digest, view in self._by_digest.items() if _expired(view)])
        if len(self._by_digest) >= MOST_TOKENS:
            raise LimitExceeded(f"A cluster has at most {MOST_TOKENS} tokens; revoke some.")
        id = f"t{os.urandom(4).hex()}"
        now = time.time()
        token = f"rf_{id}_{os.urandom(24).hex()}{self._suffix}"
        expires_at = None if expires_in is None else now + expires_in
        view = TokenView(id=id, user=user, role=role, created_at=now, expires_at=expires_at)
        self._shelf.put(_digest(token), view)
        self._by_digest[_digest(token)] = view
        self._changed()
        return NewTokenView(**view, token=token)

    def revoke(self, id_or_user: str) -> list[TokenView]:
        found = {
            key: view for key, view in self._by_digest.items() if id_or_user in (view["id"], view["user"])
        }
        if not found:
            raise NotFound(f"No token has the id or user {id_or_user[:100]!r}. See: rayfleet token ls")
        self._remove(list(found))
        self._changed()
        return list(found.values())

    def views(self) -> list[TokenView]:
        return sorted(self._by_digest.values(), key=lambda view: view["created_at"])

    def roles(self) -> dict[str, Role]:
        """Give each valid token's role by its digest, for whoever checks tokens in another process."""
        roles = {digest: view["role"] for digest, view in self._by_digest.items() if not _expired(view)}
        return roles | ({self._own: OWNER.role} if self._own else {})

    def _remove(self, digests: list[str]) -> None:
        for digest in digests:
            self._shelf.delete(digest)
            del self._by_digest[digest]

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()


def _digest(token: str) -> str:
    return token_digest(token.encode(errors="replace"))


def _expired(view: TokenView) -> bool:
    return view["expires_at"] is not None and view["expires_at"] <= time.time()
