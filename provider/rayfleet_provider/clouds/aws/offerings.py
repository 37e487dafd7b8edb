"""What an instance type has and costs, from AWS's own APIs."""

import json
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from rayfleet.protocol.catalog import CardOffer, NoticeSource
from rayfleet_provider.cloud import Config, Offering
from rayfleet_provider.clouds.aws.api import Api
from rayfleet_provider.clouds.rented import listed_zones
from rayfleet_provider.errors import BadConfig, CloudError
from rayfleet_provider.retry import Retry

logger = logging.getLogger(__name__)

_METADATA_URL = "http://169.254.169.254"
_PRICE_DEADLINE = 10  # a price is not worth delaying `ray up` for long
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


def with_template(api: Api, node_config: Config) -> Config:
    """Lay the node's settings over those of its launch template."""
    template = dict(node_config.get("LaunchTemplate", {}))
    if not template:
        return node_config
    versions = [str(template.pop("Version", "$Default"))]
    found = api.call("ec2", "describe_launch_template_versions", Versions=versions, **template)
    if not found["LaunchTemplateVersions"]:
        raise BadConfig(
            f"The launch template {template} has no version {versions[0]}; correct LaunchTemplate."
        )
    return {**found["LaunchTemplateVersions"][0]["LaunchTemplateData"], **node_config}


def type_facts(api: Api, node_config: Config) -> Config:
    name = node_config.get("InstanceType")
    if not name:
        raise BadConfig("Neither node_config nor its launch template has an InstanceType; add one.")
    try:
        reply = api.call("ec2", "describe_instance_types", InstanceTypes=[name])
    except BadConfig:
        reply = {"InstanceTypes": []}
    found: list[Config] = reply["InstanceTypes"]
    if not found:
        raise BadConfig(f"EC2 has no InstanceType {name!r} in this region; correct it, or provider.region.")
    return found[0]


def describe(api: Api, retry: Retry, provider: Config, node_config: Config) -> Offering:
    node_config = with_template(api, node_config)
    facts = type_facts(api, node_config)
    cards = _cards(facts)
    market = node_config.get("InstanceMarketOptions", {}).get("MarketType")
    metadata = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or _METADATA_URL
    return Offering(
        cpus=_cpus(facts, node_config.get("CpuOptions", {})),
        memory_mib=facts["MemoryInfo"]["SizeInMiB"],
        cards=cards,
        price=_price(api, replace(retry, deadline=_PRICE_DEADLINE), provider, facts["InstanceType"], market),
        spot=market == "spot",
        notice=NoticeSource("aws", metadata.rstrip("/")) if market == "spot" else None,
        resources=_resources(facts, cards),
    )


def _cards(facts: Config) -> tuple[CardOffer, ...]:
    cards = []
    for gpu in facts.get("GpuInfo", {}).get("Gpus", ()):
        if gpu["Manufacturer"].upper() == "NVIDIA":
            count = gpu.get("LogicalGpuCount") or gpu["Count"]  # a part of a card has Count 0
            cards += [CardOffer(gpu["Name"], gpu.get("MemoryInfo", {}).get("SizeInMiB"))] * count
    return tuple(cards)


def _resources(facts: Config, cards: tuple[CardOffer, ...]) -> dict[str, int]:
    resources = {f"accelerator_type:{card.model}": 1 for card in cards}
    devices = facts.get("NeuronInfo", {}).get("NeuronDevices", ())
    if cores := sum(device["Count"] * device["CoreInfo"]["Count"] for device in devices):
        resources |= {"neuron_cores": cores, "accelerator_type:aws-neuron-core": 1}
    return resources


def _cpus(facts: Config, options: Config) -> int:
    usual = facts["VCpuInfo"]
    if not options.keys() & {"CoreCount", "ThreadsPerCore"}:
        return int(usual["DefaultVCpus"])
    cores = options.get("CoreCount", usual["DefaultCores"])
    return int(cores * options.get("ThreadsPerCore", usual["DefaultThreadsPerCore"]))


def _price(api: Api, retry: Retry, provider: Config, name: str, market: str | None) -> float | None:
    try:
        if market == "spot":
            prices = _spot_prices(api, retry, name, listed_zones(provider))
        else:  # a capacity block is paid for in advance, at a price of its own
            prices = [] if market else _on_demand_prices(api, retry, name, provider["region"])
    except CloudError as error:
        logger.warning("The price of %s is unknown; set it in provider.fleet.prices. %s", name, error)
        return None
    # The launch may land in any zone, and a budget must cover the dearest.
    return max((price for price in prices if price > 0), default=None)


def _spot_prices(api: Api, retry: Retry, name: str, zones: list[str]) -> list[float]:
    history = api.items(
        "ec2",
        "describe_spot_price_history",
        "SpotPriceHistory",
        retry,
        InstanceTypes=[name],
        ProductDescriptions=["Linux/UNIX"],
        StartTime=time.time(),  # gives the price now in force in each zone
    )
    rows = sorted(history, key=lambda row: row["Timestamp"])
    latest = {row["AvailabilityZone"]: float(row["SpotPrice"]) for row in rows}
    return [price for zone, price in latest.items() if zone in zones or not zones]


def _on_demand_prices(api: Api, retry: Retry, name: str, region: str) -> list[float]:
    terms = _PLAIN_LINUX | {"instanceType": name, "regionCode": region}
    filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in terms.items()]
    products = api.items(
        "pricing", "get_products", "PriceList", retry, ServiceCode="AmazonEC2", Filters=filters
    )
    return [price for product in products for price in _hourly_prices(json.loads(product))]


def _hourly_prices(product: Config) -> Iterator[float]:
    for term in product.get("terms", {}).get("OnDemand", {}).values():
        for dimension in term["priceDimensions"].values():
            yield float(dimension["pricePerUnit"].get("USD", 0))
