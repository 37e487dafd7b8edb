"""Turns a `node_config`, as Ray's provider takes it, into what Google's APIs take."""

import copy
import re
import uuid

from rayfleet_provider.cloud import CLUSTER_TAG, Config, Tags
from rayfleet_provider.clouds.gcp._ray import accelerator_config_to_type
from rayfleet_provider.clouds.gcp.api import last_part
from rayfleet_provider.tags import HEAD, KIND

SELF_KEY = "rayfleet-self"  # in a machine's metadata: the URL by which it can delete itself
TEMPLATE_KEYS = ("sourceInstanceTemplate", "sourceMachineImage")
_PLAIN_IMAGE = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
_GPU_IMAGE = (
    "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580"
)
_DISK_GB = 100


def is_tpu(node_config: Config) -> bool:
    names_accelerator = "acceleratorType" in node_config or "acceleratorConfig" in node_config
    return names_accelerator and "machineType" not in node_config


def tpu_type(node: Config) -> str:
    """Name a TPU's type, such as `v4-16`."""
    config = node.get("acceleratorConfig")
    return str(node.get("acceleratorType") or accelerator_config_to_type(config))


def machine_name(tags: Tags, key: str, index: int, suffix: str) -> str:
    """Make a name that is the same for a repeated launch, and never the same otherwise."""
    stem = re.sub(r"[^a-z0-9]+", "-", tags[CLUSTER_TAG].lower())[:24].strip("-")
    role = HEAD if tags.get(KIND) == HEAD else "worker"
    return f"ray-{stem}-{role}-{request_id(key, index)[-12:]}-{suffix}"


def request_id(key: str, index: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{key}/{index}"))


def scheduling_of(node_config: Config) -> Config:
    """Read `scheduling` as one mapping, although Ray's examples write it as a list of its fields."""
    given = node_config.get("scheduling", {})
    parts = given if isinstance(given, list) else [given]
    return {key: value for part in parts for key, value in part.items()}


def is_spot(machine: Config) -> bool:
    scheduling = scheduling_of(machine) | machine.get("schedulingConfig", {})
    return bool(scheduling.get("preemptible") or scheduling.get("spot") or _spot_model(scheduling))


def vm_body(node_config: Config, tags: Tags, name: str, zone: str, url: str) -> Config:
    body = copy.deepcopy(node_config)
    body.pop("networkConfig", None)  # Ray's bootstrap gives every type both kinds of network
    templated = bool(body.keys() & TEMPLATE_KEYS)
    body.pop("sourceInstanceTemplate", None)
    body |= {"name": name, "labels": {**body.get("labels", {}), **tags}}
    has_cards = _has_cards(body)
    _move_to(zone, body, "machineType")
    for accelerator in body.get("guestAccelerators", ()):
        _move_to(zone, accelerator, "acceleratorType")
    if not templated and not body.get("disks"):
        image = _GPU_IMAGE if has_cards else _PLAIN_IMAGE
        body["disks"] = [{"boot": True, "initializeParams": {"sourceImage": image, "diskSizeGb": _DISK_GB}}]
    for disk in body.get("disks", ()):
        if "initializeParams" in disk:  # made for this VM, so it must not outlive it
            disk.setdefault("autoDelete", True)
            _move_to(zone, disk["initializeParams"], "diskType")
    # A field that is given replaces the template's whole field.
    if not templated or "scheduling" in body:
        body["scheduling"] = _scheduling(body, has_cards)
    if not templated or "metadata" in body:
        body.setdefault("metadata", {}).setdefault("items", []).append({"key": SELF_KEY, "value": url})
    return body


def tpu_body(node_config: Config, tags: Tags, url: str) -> Config:
    body = copy.deepcopy(node_config)
    body.pop("networkInterfaces", None)
    body["labels"] = {**body.get("labels", {}), **tags}
    body["metadata"] = {**body.get("metadata", {}), SELF_KEY: url}
    if "networkConfigs" in body:
        body.pop("networkConfig", None)
    else:
        body.setdefault("networkConfig", {}).setdefault("enableExternalIps", True)
    if accounts := body.pop("serviceAccounts", None):  # as Ray gives it to a head
        body.setdefault(
            "serviceAccount", {"email": accounts[0].get("email"), "scope": accounts[0].get("scopes", [])}
        )
    return body


def _has_cards(body: Config) -> bool:
    has_built_in = re.match(r"[ag]\d", last_part(body.get("machineType", "")))
    return bool(has_built_in or body.get("guestAccelerators"))


def _spot_model(scheduling: Config) -> bool:
    return scheduling.get("provisioningModel") == "SPOT"


def _scheduling(body: Config, has_cards: bool) -> Config:
    scheduling = scheduling_of(body)
    if has_cards or is_spot(body):  # neither can migrate, and GCE refuses the default
        scheduling.setdefault("onHostMaintenance", "TERMINATE")
    if is_spot(body):
        scheduling.setdefault("automaticRestart", False)
    if _spot_model(scheduling):
        scheduling.setdefault("instanceTerminationAction", "DELETE")
    return scheduling


def _move_to(zone: str, section: Config, field: str) -> None:
    """Turn a field's bare name, or its URL in any zone, into its URL in this zone."""
    if field in section:
        section[field] = f"zones/{zone}/{field}s/{last_part(section[field])}"
