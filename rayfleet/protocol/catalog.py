"""What each node type offers. The provider writes it at `ray up`; the scheduler plans with it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rayfleet.storage.versions import Format, from_known_fields

CATALOG_KEY = "catalog"  # under `provider`, in the cluster file that Ray puts on the head
NAMESPACE = "rayfleet"  # Ray's namespace for the actors and the claims
SCHEDULER_ACTOR = "scheduler"
NODE_ID_LABEL = "rayfleet/node-id"  # Ray labels, set on every node
NODE_TYPE_LABEL = "rayfleet/node-type"

NODE_TYPE = Format("catalog's entry")


@dataclass(frozen=True)
class CardOffer:
    model: str
    memory_mib: int | None  # as advertised; None until a node of the type has been measured


@dataclass(frozen=True)
class NoticeSource:
    """Where a spot machine learns that it is about to be taken back."""

    style: Literal["aws", "gcp"]
    url: str  # scheme and host of the metadata server


@dataclass(frozen=True)
class NodeType:
    name: str
    cpus: float
    memory_mib: int | None
    cards: tuple[CardOffer, ...] = ()
    price: float | None = None  # dollars an hour; None is unknown
    spot: bool = False
    min_workers: int = 0
    max_workers: int = 0
    head: bool = False
    simulated: bool = False  # its cards are not real
    claimable: bool = True  # TPU types serve plain Ray work only
    notice: NoticeSource | None = None

    def dump(self) -> dict[str, Any]:
        record = asdict(self) | {"cards": [asdict(card) for card in self.cards]}
        # Format 1 has no stamp, because the first release fails on a field that it does not know.
        return NODE_TYPE.stamp(record) if NODE_TYPE.migrations else record

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> "NodeType":
        """Load what `dump` gave, in this release or another. Unknown fields are ignored."""
        data = NODE_TYPE.upgrade(dict(data), f"for the node type {data.get('name')!r}")
        cards = tuple(from_known_fields(CardOffer, card) for card in data.get("cards", ()))
        notice = from_known_fields(NoticeSource, data["notice"]) if data.get("notice") else None
        return from_known_fields(cls, {**data, "cards": cards, "notice": notice})


def claim_resource(type_name: str) -> str:
    """Name the custom Ray resource by which a claim asks for this type. Each such node has one."""
    return f"rayfleet-{type_name}"


def read_catalog(cluster_config: Mapping[str, Any]) -> dict[str, NodeType]:
    return {name: NodeType.load(data) for name, data in cluster_config["provider"][CATALOG_KEY].items()}
