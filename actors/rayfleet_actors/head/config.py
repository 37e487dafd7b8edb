"""The cluster file, as the scheduler needs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayfleet.protocol.catalog import NodeType, read_catalog
from rayfleet.specs.settings import FleetSettings


@dataclass(frozen=True)
class FleetConfig:
    cluster: str
    cloud: str
    max_workers: int
    settings: FleetSettings
    catalog: Mapping[str, NodeType]
    raw: Mapping[str, Any]

    @classmethod
    def of(cls, raw: Mapping[str, Any]) -> "FleetConfig":
        catalog = read_catalog(raw)
        max_workers = raw.get("max_workers", sum(type.max_workers for type in catalog.values()))
        return cls(
            cluster=raw["cluster_name"],
            cloud=raw["provider"]["cloud"],
            max_workers=max_workers,
            settings=FleetSettings.of(raw),
            catalog=catalog,
            raw=raw,
        )

    @property
    def pools(self) -> list[str]:
        """Places that take actions but do their own placement."""
        return ["kubernetes"] if self.settings.kubernetes else []

    @property
    def head_takes_actions(self) -> bool:
        types = self.catalog.values()
        worker_types = [type for type in types if type.claimable and type.max_workers and not type.head]
        has_workers = self.max_workers > 0 and bool(worker_types)
        head_has_cards = any(type.head and type.cards for type in types)
        return head_has_cards or not has_workers
