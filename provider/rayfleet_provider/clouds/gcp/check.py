"""What Google would refuse in a cluster file, or what would leak a machine."""

import json
import re
from functools import cache, partial
from typing import Any

from googleapiclient.discovery_cache import get_static_doc

from rayfleet.specs.cluster import Problems
from rayfleet.specs.fields import FieldPath
from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.gcp import bodies
from rayfleet_provider.clouds.gcp._ray import chips_per_host, validate_tpu_config
from rayfleet_provider.clouds.gcp.api import VERSIONS, last_part
from rayfleet_provider.clouds.rented import listed_zones, node_configs, provider_problems
from rayfleet_provider.clouds.shapes import Shape, misfits

_LONGEST_CLUSTER_NAME = 52  # Ray's label `ray-NAME-worker` has to fit
_LONGEST_LABEL = 63
_MOST_LABELS = 50  # of GCE's 64; the others are the cluster's own
_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int, str),
    "number": (float, int),
    "boolean": (bool,),
}
_REFUSED = {
    "name": "is set by rayfleet at each launch; remove it",
    "deletionProtection": "would keep `down` from ending the machine; remove it",
}


def _as_label(text: str, longest: int = _LONGEST_LABEL) -> str:
    return re.sub(r"[^a-z0-9_-]", "_", text.lower())[:longest]


def problems(cluster: Config) -> Problems:
    yield from provider_problems(cluster["provider"], "project_id", "gcp_credentials")
    yield from _project_problems(cluster["provider"])
    yield from _label_problem(("cluster_name",), cluster.get("cluster_name", ""), _LONGEST_CLUSTER_NAME)
    for at, node_config in node_configs(cluster):
        yield from _label_problem(at[:-1], at[-2])
        if found := list(_misfits(node_config, at)):
            yield from found
        else:
            yield from _contradictions(node_config, at)


def _project_problems(provider: Config) -> Problems:
    if not isinstance(provider.get("project_id"), str) or not provider["project_id"]:
        yield ("provider", "project_id"), "is required; add your project's id, from `gcloud projects list`"
    region = provider.get("region")
    zones = listed_zones(provider)
    if not isinstance(region, str) or not re.fullmatch(r"[a-z]+(-[a-z]+)+[0-9]+", region):
        yield ("provider", "region"), "should name one Google Cloud region, such as us-central1"
    elif not zones or not all(re.fullmatch(rf"{region}-[a-z0-9]+", zone) for zone in zones):
        fix = f"such as {region}-b, or several in one text: {region}-b,{region}-c"
        yield ("provider", "availability_zone"), f"should name a zone of {region}, {fix}"
    given = provider.get("gcp_credentials")
    if given is not None and not (isinstance(given, dict) and given.keys() >= {"type", "credentials"}):
        yield ("provider", "gcp_credentials"), "needs `type` and `credentials`; add them, or remove it"


def _label_problem(at: FieldPath, text: object, longest: int = _LONGEST_LABEL) -> Problems:
    legal = _as_label(str(text), longest)
    if legal != str(text):
        rule = f"at most {longest} lowercase letters, digits, _ and -"
        yield at, f"becomes a GCE label, which takes {rule}; write {legal}"


def _misfits(node_config: Config, at: FieldPath) -> Problems:
    scheduling = node_config.get("scheduling")
    if isinstance(scheduling, list) and all(isinstance(part, dict) for part in scheduling):
        node_config = node_config | {"scheduling": bodies.scheduling_of(node_config)}
    anything = Shape()  # for what Ray's provider takes beyond the API
    if bodies.is_tpu(node_config):
        accounts = Shape((list,), each=Shape((dict,)))
        extra = {"networkInterfaces": anything, "serviceAccounts": accounts}
        schemas = _schemas("tpu")
        fields = schemas["Node"]["properties"]
    else:
        extra = {"networkConfig": anything, "sourceInstanceTemplate": Shape((str,))}
        schemas = _schemas("compute")
        fields = schemas["Instance"]["properties"]
    return misfits(node_config, Shape((dict,), fields | extra), partial(_shape, schemas), at)


def _contradictions(node_config: Config, at: FieldPath) -> Problems:
    for key, problem in _REFUSED.items():
        if node_config.get(key):
            yield (*at, key), problem
    yield from _labels_problems(node_config.get("labels", {}), (*at, "labels"))
    if bodies.is_tpu(node_config):
        yield from _tpu_problems(node_config, at)
    elif "sourceInstanceTemplate" not in node_config:
        yield from _vm_problems(node_config, at)
    for index, card in enumerate(node_config.get("guestAccelerators", ())):
        if "acceleratorType" not in card or not str(card.get("acceleratorCount")).isdecimal():
            yield (*at, "guestAccelerators", index), "needs acceleratorType and acceleratorCount; add them"


def _labels_problems(labels: Config, at: FieldPath) -> Problems:
    if len(labels) > _MOST_LABELS:
        yield at, f"has {len(labels)} labels; keep to {_MOST_LABELS}"
    for key, value in labels.items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", str(key)):
            yield (*at, key), "is not a GCE label's key; use lowercase, and begin with a letter"
        yield from _label_problem((*at, key), value)


def _vm_problems(node_config: Config, at: FieldPath) -> Problems:
    if "machineType" not in node_config:
        yield (*at, "machineType"), "is required; add one such as g2-standard-8, or a TPU's acceleratorType"
        return
    is_arm = re.match(r"(t2a|\w\da|a4x)-", last_part(node_config["machineType"]))
    if is_arm and "disks" not in node_config:
        yield (*at, "disks"), "is required, as the default image is not for Arm; add a boot disk"


def _tpu_problems(node_config: Config, at: FieldPath) -> Problems:
    try:
        validate_tpu_config(node_config)
        chips_per_host(bodies.tpu_type(node_config))
    except ValueError as error:
        fix = "Write acceleratorType: v5litepod-8, or acceleratorConfig: {type: V4, topology: 2x2x2}"
        yield at, f"{str(error).rstrip('.')}. {fix}"
    if "runtimeVersion" not in node_config:
        yield (*at, "runtimeVersion"), "is required for a TPU; add one, such as tpu-ubuntu2204-base"


@cache
def _schemas(api: str) -> Config:
    schemas: Config = json.loads(get_static_doc(api, VERSIONS[api]))["schemas"]
    return schemas


def _shape(schemas: Config, described: Any) -> Shape:
    if isinstance(described, Shape):
        return described
    schema = schemas[described["$ref"]] if "$ref" in described else described
    types = (int, str) if "int" in schema.get("format", "") else _TYPES.get(schema["type"], ())
    return Shape(
        types, schema.get("properties", {}), schema.get("items") or schema.get("additionalProperties")
    )
