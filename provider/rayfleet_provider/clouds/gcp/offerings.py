"""What a machine type has. Google's APIs give neither its price nor its cards' memory."""

import os
import re

from rayfleet.protocol.catalog import CardOffer, NoticeSource
from rayfleet_provider.cloud import Config, Offering
from rayfleet_provider.clouds.gcp import bodies
from rayfleet_provider.clouds.gcp._ray import chips_per_host
from rayfleet_provider.clouds.gcp.api import Api, last_part
from rayfleet_provider.clouds.rented import listed_zones
from rayfleet_provider.errors import BadConfig

_METADATA_HOST = "metadata.google.internal"
# As NVIDIA advertises them. Any other card is measured on the first node of its type.
_CARD_GIB = {"T4": 16, "L4": 24, "P4": 8, "P100": 16, "V100": 16, "A100": 40, "B200": 180}


def describe(api: Api, node_config: Config) -> Offering:
    if bodies.is_tpu(node_config):
        kind = bodies.tpu_type(node_config)
        resources = {"TPU": chips_per_host(kind), f"TPU-{kind}-head": 1}
        return Offering(spot=bodies.is_spot(node_config), claimable=False, resources=resources)
    settings = _with_template(api, node_config)
    zones = listed_zones(api.cloud.provider)
    machine = next(filter(None, (offered(api, settings, zone) for zone in zones)), None)
    if machine is None:
        raise BadConfig(
            not_offered(settings, ", ".join(zones)) + " Correct it, or provider.availability_zone."
        )
    cards = _cards(machine, settings)
    spot = bodies.is_spot(settings)
    metadata = "http://" + (os.environ.get("GCE_METADATA_HOST") or _METADATA_HOST)
    return Offering(
        cpus=machine["guestCpus"],
        memory_mib=machine["memoryMb"],
        cards=cards,
        spot=spot,
        notice=NoticeSource("gcp", metadata) if spot else None,
        resources={f"accelerator_type:{card.model}": 1 for card in cards},
    )


def _cards(machine: Config, settings: Config) -> tuple[CardOffer, ...]:
    """List the NVIDIA cards that the machine type has built in, or else those that the settings attach."""
    built_in = [
        (each["guestAcceleratorType"], each["guestAcceleratorCount"])
        for each in machine.get("accelerators", ())
    ]
    attached = [
        (each["acceleratorType"], each["acceleratorCount"]) for each in settings.get("guestAccelerators", ())
    ]
    cards = []
    for url, count in built_in or attached:
        kind = last_part(url)
        if kind.startswith("nvidia-"):
            cards += [_card(kind)] * int(count)
    return tuple(cards)


def offered(api: Api, node_config: Config, zone: str) -> Config | None:
    """Fetch the machine type, if this zone has both it and its cards."""
    where = {"project": api.cloud.provider["project_id"], "zone": zone}
    for card in node_config.get("guestAccelerators", ()):
        kind = last_part(card["acceleratorType"])
        if not api.find("compute.acceleratorTypes.get", acceleratorType=kind, **where):
            return None
    return api.find("compute.machineTypes.get", machineType=last_part(node_config["machineType"]), **where)


def not_offered(node_config: Config, zones: str) -> str:
    cards = "".join(
        f" with {last_part(each['acceleratorType'])}" for each in node_config.get("guestAccelerators", ())
    )
    return f"GCE has no machineType {last_part(node_config['machineType'])}{cards} in {zones}."


def _with_template(api: Api, node_config: Config) -> Config:
    url = node_config.get("sourceInstanceTemplate")
    if not url:
        return node_config
    where = {"project": api.cloud.provider["project_id"]}
    where |= dict(re.findall(r"\b(project|region)s/([^/]+)/", url))
    collection = "regionInstanceTemplates" if "region" in where else "instanceTemplates"
    template = api.find(f"compute.{collection}.get", instanceTemplate=last_part(url), **where)
    if not template:
        raise BadConfig(f"sourceInstanceTemplate {url} does not exist; correct it.")
    return {**template["properties"], **node_config}


def _card(kind: str) -> CardOffer:
    """Describe a card from a name such as `nvidia-tesla-t4` or `nvidia-h100-mega-80gb`."""
    model = re.sub(r"^nvidia-(tesla-)?|-mega|-\d+gb|-vws$", "", kind).upper()
    stated = re.search(r"-(\d+)gb", kind)
    gib = int(stated[1]) if stated else _CARD_GIB.get(model)
    return CardOffer(model, gib * 1024 if gib else None)
