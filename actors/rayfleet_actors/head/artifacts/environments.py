"""Knows the environments that nodes share, and who is building which. Synchronous, as the inventory is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from rayfleet.errors import Conflict, StoreError
from rayfleet.storage.versions import Format, from_known_fields
from rayfleet_actors.head.artifacts.inventory import TRANSFER_KEPT, Inventory
from rayfleet_actors.head.store.environments import SHELF
from rayfleet_actors.protocol.environments import CLAIM_SECONDS, EnvironmentClaim, EnvironmentOffer

KEPT_SECONDS = 7 * 24 * 3600.0  # after its last use
MOST_ENVIRONMENTS = 200
_UNSHARED_SECONDS = 600.0  # for which no node waits for another, once a build has given nothing to share
_NOTED_EVERY = 60.0
_RECORD = Format("record of a shared environment")


@dataclass(frozen=True)
class Stored:
    tree: str
    used_at: float


class Builders:
    """Lets one node at a time build an environment. After a restart, the builders claim theirs again."""

    def __init__(self) -> None:
        self._turns: dict[
            str, tuple[str | None, float]
        ] = {}  # by key: the node, or None for all, and until when

    def may_build(self, claim: EnvironmentClaim, now: float) -> bool:
        self._turns = {key: turn for key, turn in self._turns.items() if turn[1] > now}
        node, _ = self._turns.get(claim.key, (claim.node, now))
        if node == claim.node:
            self._turns[claim.key] = (node, now + CLAIM_SECONDS)
        return node in (None, claim.node)

    def release(self, claim: EnvironmentClaim, for_all: bool, now: float) -> None:
        if claim.key not in self._turns or self._turns[claim.key][0] == claim.node:
            self._turns[claim.key] = (None, now + _UNSHARED_SECONDS if for_all else now)


class Environments:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._catalog = inventory.catalog
        self._shelf = inventory.store.shelf(SHELF)
        self._stored = self._shelf.loaded(
            lambda value: from_known_fields(Stored, _RECORD.upgrade(value, SHELF))
        )
        self._builders = Builders()
        inventory.keepers.append(self._trees)

    def _trees(self) -> Iterator[str]:
        return (stored.tree for stored in self._stored.values())

    def claim(self, claim: EnvironmentClaim) -> EnvironmentOffer:
        now = self._inventory.now()
        for key in (claim.key, _for_one_type(claim)):
            if stored := self._stored.get(key):
                if stored.used_at < now - _NOTED_EVERY:
                    with suppress(StoreError):
                        self._put(key, replace(stored, used_at=now))
                return EnvironmentOffer(tree=stored.tree)
        return EnvironmentOffer(may_build=self._builders.may_build(claim, now))

    def release(self, claim: EnvironmentClaim, for_all: bool) -> None:
        self._builders.release(claim, for_all, self._inventory.now())

    def keep(self, claim: EnvironmentClaim, id: str, for_its_type: bool) -> None:
        """Make a committed tree the environment, unless another node's came first."""
        tree = self._catalog.tree(id)
        if tree is None:
            raise Conflict("its files were removed to make room")
        self._catalog.set_times(id, tree.used_at, committed_at=0)  # no submission is awaited
        key = _for_one_type(claim) if for_its_type else claim.key
        if key not in self._stored:
            self._put(key, Stored(id, self._inventory.now()))
        self.release(claim, for_all=False)
        for surplus in self.oldest_first()[:-MOST_ENVIRONMENTS]:
            self.forget(surplus)

    def oldest_first(self, unused_for: float = 0.0) -> list[str]:
        """List the trees by their last use."""
        latest = self._inventory.now() - unused_for
        ordered = sorted(self._stored.values(), key=lambda stored: stored.used_at)
        return [stored.tree for stored in ordered if not unused_for or stored.used_at <= latest]

    def replaceable(self) -> dict[str, int]:
        """Give the size of each tree that may go for another environment, as no node is fetching it."""
        trees = map(self._catalog.tree, self.oldest_first(unused_for=TRANSFER_KEPT))
        return {tree.id: tree.size for tree in trees if tree}

    def forget(self, id: str) -> None:
        """Let go of a tree. A node that is fetching it builds instead, so it has no grace."""
        keys = [key for key, stored in self._stored.items() if stored.tree == id]
        with self._inventory.store.transaction():
            for key in keys:
                self._shelf.delete(key)
            if keys and self._catalog.names_of_tree(id) == 0:
                self._catalog.set_times(id, 0, 0)
        for key in keys:
            del self._stored[key]

    def forget_unused(self) -> None:
        for tree in self.oldest_first(unused_for=KEPT_SECONDS):
            self.forget(tree)

    def _put(self, key: str, stored: Stored) -> None:
        self._shelf.put(key, _RECORD.stamp(asdict(stored)))
        self._stored[key] = stored


def _for_one_type(claim: EnvironmentClaim) -> str:
    return f"{claim.key} on {claim.node_type}"
