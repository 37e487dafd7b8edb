"""What `max_hourly_cost` means for the machines that the cluster file itself asks for."""

from rayfleet.protocol.catalog import CATALOG_KEY, read_catalog
from rayfleet.protocol.spending import affordable_min_workers, hourly_cost
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.settings import FleetSettings
from rayfleet_provider.cloud import Config
from rayfleet_provider.notices import warn


def check_head(provider: Config) -> None:
    """Refuse to rent a head that alone costs more than the cap."""
    cluster = {"provider": provider}
    cap = FleetSettings.of(cluster).max_hourly_cost
    if cap is None:
        return
    price = hourly_cost(read_catalog(cluster), {})
    if price > cap:
        problem = (
            f"is ${cap:.2f}, but the head alone costs ${price:.2f} an hour; raise it, or use a cheaper head"
        )
        raise InvalidFields([(("provider", "fleet", "max_hourly_cost"), problem)])


def lower_min_workers(cluster: Config) -> None:
    """Ask Ray for no more `min_workers` than the cap allows, as the planner counts on getting them all."""
    catalog = read_catalog(cluster)
    cap = FleetSettings.of(cluster).max_hourly_cost
    for name, count in affordable_min_workers(catalog, cap).items():
        type = catalog[name]
        if count == type.min_workers:
            continue
        fix = "Give its price in fleet.prices" if type.price is None else "Raise the cap"
        warn(
            f"max_hourly_cost allows only {count} of the {type.min_workers} min_workers of type {name}. "
            f"{fix}, or lower min_workers."
        )
        cluster["available_node_types"][name]["min_workers"] = count
        cluster["provider"][CATALOG_KEY][name]["min_workers"] = count
