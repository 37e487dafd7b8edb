"""Cluster files as the scheduler finds them on the head, with the catalog filled in."""

from rayfleet.protocol.catalog import CATALOG_KEY, CardOffer, NodeType


def worker_type(name, cards=(), price=1.0, max_workers=2, cpus=8, memory_gib=32, **more):
    """`cards` are sizes in GiB."""
    offers = tuple(CardOffer("simulated", size * 1024) for size in cards)
    return NodeType(
        name, cpus, memory_gib * 1024, offers, price, max_workers=max_workers, simulated=True, **more
    )


HEAD = NodeType("head", 1, 4096, price=0.0, head=True)
TYPES = (
    HEAD,
    worker_type("small", [16], 0.53, cpus=4, memory_gib=16),
    worker_type("big", [24, 24], 2.0, max_workers=1),
)


def cluster_config(types=TYPES, fleet=None, max_workers=3):
    provider = {
        "cloud": "local",
        "fleet": fleet or {},
        CATALOG_KEY: {type.name: type.dump() for type in types},
    }
    return {"cluster_name": "rig", "max_workers": max_workers, "provider": provider}
