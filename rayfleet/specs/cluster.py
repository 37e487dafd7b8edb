"""Checks a whole cluster file before anything starts. Each cloud adds its own checks."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import FieldPath, InvalidFields, suggestion
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.spelling import CLUSTER_NAME
from rayfleet.specs.units import parse_seconds

PROVIDER_MODULE = "rayfleet_provider.FleetProvider"
CLOUDS = ("local", "aws", "gcp", "ssh")

Problems = Iterator[tuple[FieldPath, str]]

_TYPE_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")  # it becomes a Ray label
_RAYS_PROVIDERS = ("aws", "gcp", "local", "azure", "aliyun", "vsphere", "kuberay")
_MOST_PROBLEMS_SHOWN = 10

# What each field of Ray's schema should be, as the end of the sentence "should be ...".
_TEXT = "text; put it in quotes"
_COUNT = "a whole number, 0 or more, without quotes"
_WHOLE = "a whole number"
_ANYTHING = "anything"
_NUMBER = "a number, 0 or more, without quotes"
_SWITCH = "true or false"
_MAPPING = "a mapping, like {}"
_TEXTS = "a list of texts, like []; put an item that holds ': ' in quotes"
_SETUP = ("setup_commands", "head_setup_commands", "worker_setup_commands")

_FILE = {
    **dict.fromkeys(("cluster_name", "head_node_type", "auth_mode"), _TEXT),
    "max_workers": _COUNT,
    "min_workers": _COUNT,  # Ray drops it
    **dict.fromkeys(("upscaling_speed", "idle_timeout_minutes"), _NUMBER),
    **dict.fromkeys(("file_mounts_sync_continuously", "no_restart"), _SWITCH),
    **dict.fromkeys(
        ("provider", "auth", "docker", "file_mounts", "metadata", "available_node_types"), _MAPPING
    ),
    **dict.fromkeys(
        ("cluster_synced_files", "rsync_exclude", "rsync_filter", "initialization_commands"), _TEXTS
    ),
    **dict.fromkeys((*_SETUP, "head_start_ray_commands", "worker_start_ray_commands"), _TEXTS),
}
_NODE_TYPE = {
    **dict.fromkeys(("node_config", "resources", "labels", "docker"), _MAPPING),
    **dict.fromkeys(("min_workers", "max_workers"), _COUNT),
    **dict.fromkeys(("initialization_commands", "worker_setup_commands"), _TEXTS),
    "idle_timeout_s": _NUMBER,
    "priority": _WHOLE,
}
_AUTH = {
    **dict.fromkeys(("ssh_user", "ssh_public_key", "ssh_private_key", "ssh_proxy_command"), _TEXT),
    "ssh_proxy_use_node_id": _SWITCH,
}
_TYPE_DOCKER = {"worker_image": _TEXT, "worker_run_options": _TEXTS, "pull_before_run": _SWITCH}
_DOCKER = {
    **_TYPE_DOCKER,
    **dict.fromkeys(("image", "head_image", "container_name"), _TEXT),
    **dict.fromkeys(("run_options", "head_run_options"), _TEXTS),
    **dict.fromkeys(
        ("disable_automatic_runtime_detection", "disable_shm_size_detection", "use_podman"), _SWITCH
    ),
}
_ANY_PROVIDER = {
    **dict.fromkeys(("type", "module", "cloud", "power_off_command"), _TEXT),
    **dict.fromkeys(("cache_stopped_nodes", "use_internal_ips"), _SWITCH),
    **dict.fromkeys(("fleet", "shortage_memory"), _ANYTHING),
}
_SSH_PROVIDER = {**_ANY_PROVIDER, "head_ip": _TEXT, "external_head_ip": _TEXT, "worker_ips": _TEXTS}


def check_cluster(cluster: object) -> None:
    """Check a cluster file. Raises InvalidFields, with the place and the fix of each problem."""
    if not isinstance(cluster, Mapping):
        raise InvalidFields(
            [((), "a cluster file is a mapping of fields; `rayfleet init` writes an example")]
        )
    # Each step relies on those before it.
    for step in (_outline, _provider, _sections, _node_types, _references):
        if problems := list(step(cluster)):
            raise InvalidFields(problems[:_MOST_PROBLEMS_SHOWN])


def shortage_memory(provider: Mapping[str, Any]) -> float:
    """Give the seconds for which a refused launch is not tried again."""
    return parse_seconds(provider.get("shortage_memory", "3m"))


def _fits(value: object, kind: str) -> bool:
    whole = isinstance(value, int) and not isinstance(value, bool)
    return {
        _TEXT: isinstance(value, str),
        _COUNT: whole and isinstance(value, int) and value >= 0,
        _NUMBER: (whole or isinstance(value, float)) and 0 <= value < float("inf"),  # type: ignore[operator]
        _SWITCH: isinstance(value, bool),
        _MAPPING: isinstance(value, Mapping),
        _TEXTS: isinstance(value, list) and all(isinstance(item, str) for item in value),
        _WHOLE: whole,
        _ANYTHING: True,
    }[kind]


def _fields(section: Mapping[Any, Any], known: Mapping[str, str], at: FieldPath) -> Problems:
    for key, value in section.items():
        if key not in known:
            yield (*at, str(key)), f"unknown field; {_advice_on(key, known, at)}"
        elif not _fits(value, known[key]):
            empty = "is empty, but " if value is None else ""
            yield (*at, key), f"{empty}should be {known[key]}"


def _advice_on(unknown: object, known: Mapping[str, str], at: FieldPath) -> str:
    if unknown == "fleet" and not at:
        return "move it under provider"
    if unknown in FleetSettings.model_fields:
        return "move it under provider.fleet"
    return suggestion(str(unknown), list(known))


def _values(section: Mapping[Any, Any], kind: str, at: FieldPath) -> Problems:
    for key, value in section.items():
        if not isinstance(key, str):
            yield (*at, str(key)), f"the name should be {_TEXT}"
        elif not _fits(value, kind):
            yield (*at, key), f"should be {kind}"


def _outline(cluster: Mapping[Any, Any]) -> Problems:
    provider = cluster.get("provider")
    if isinstance(provider, Mapping) and provider.get("type") in _RAYS_PROVIDERS:
        yield ("provider", "type"), "is one of Ray's own; convert the file with `rayfleet init --from FILE`"
        return
    legacy = ("head_node", "worker_nodes")
    for key in legacy:
        if cluster.get(key):
            yield (key,), "is no longer read by Ray; describe the machines under available_node_types"
    yield from _fields({key: value for key, value in cluster.items() if key not in legacy}, _FILE, ())
    examples = {
        "cluster_name": "demo",
        "max_workers": "4",
        "provider": f"{{type: external, module: {PROVIDER_MODULE}, cloud: local}}",
        "head_node_type": "head",
        "available_node_types": "{head: {node_config: {}, resources: {}}}",
        **dict.fromkeys(_SETUP, "[]"),  # Ray reads these before it loads a provider
    }
    for key, example in examples.items():
        if key not in cluster:
            yield (key,), f"is required; add `{key}: {example}`"


def _provider(cluster: Mapping[str, Any]) -> Problems:
    provider = cluster["provider"]
    for key, value in (("type", "external"), ("module", PROVIDER_MODULE)):
        if provider.get(key) != value:
            yield ("provider", key), f"should be {value}"
    if (cloud := provider.get("cloud")) not in CLOUDS:
        yield ("provider", "cloud"), f"should name a cloud; {suggestion(str(cloud or ''), list(CLOUDS))}"
        return
    known = _SSH_PROVIDER if cloud == "ssh" else _ANY_PROVIDER
    if cloud in ("aws", "gcp"):  # their other keys are those of Ray's providers
        provider = {
            key: value for key, value in provider.items() if key in {*known, *FleetSettings.model_fields}
        }
    elif "power_off_command" in provider:
        yield (
            ("provider", "power_off_command"),
            f"machines of `cloud: {cloud}` are never powered off; remove it",
        )
    yield from _fields(provider, known, ("provider",))
    try:
        shortage_memory(provider)
    except InvalidInput as error:
        yield ("provider", "shortage_memory"), str(error)


def _sections(cluster: Mapping[str, Any]) -> Problems:
    if not CLUSTER_NAME.fullmatch(cluster["cluster_name"]):
        yield ("cluster_name",), "should be up to 63 letters, digits, _ . and -, like team-a"
    if cluster.get("auth_mode", "token") != "token":
        yield ("auth_mode",), "should be token, which also guards rayfleet's API; remove it"
    yield from _fields(cluster.get("auth", {}), _AUTH, ("auth",))
    docker = cluster.get("docker", {})
    yield from _fields(docker, _DOCKER, ("docker",))
    has_image = docker.get("image") or (docker.get("head_image") and docker.get("worker_image"))
    if bool(has_image) != bool(docker.get("container_name")):
        yield ("docker",), "needs both an image and a container_name; add the one that is missing"
    yield from _values(cluster.get("file_mounts", {}), _TEXT, ("file_mounts",))
    yield from _values(cluster["available_node_types"], _MAPPING, ("available_node_types",))


def _node_types(cluster: Mapping[str, Any]) -> Problems:
    for name, entry in cluster["available_node_types"].items():
        at = ("available_node_types", name)
        if not _TYPE_NAME.fullmatch(name):
            yield (
                at,
                "the name should be up to 63 letters, digits, _ . and -, with a letter or digit at each end",
            )
        if problems := list(_fields(entry, _NODE_TYPE, at)):
            yield from problems
            continue
        if "node_config" not in entry:
            yield (*at, "node_config"), "is required; add what the cloud should launch"
        yield from _values(entry.get("resources", {}), _COUNT, (*at, "resources"))
        yield from _values(entry.get("labels", {}), _TEXT, (*at, "labels"))
        yield from _fields(entry.get("docker", {}), _TYPE_DOCKER, (*at, "docker"))
        default_most = 0 if name == cluster["head_node_type"] else cluster["max_workers"]
        most = entry.get("max_workers", default_most)
        if entry.get("min_workers", 0) > most:
            yield (
                (*at, "min_workers"),
                f"is more than its max_workers of {most}; lower one or raise the other",
            )


def _references(cluster: Mapping[str, Any]) -> Problems:
    types = cluster["available_node_types"]
    if cluster["head_node_type"] not in types:
        hint = suggestion(cluster["head_node_type"], list(types)) if types else "add it"
        yield ("head_node_type",), f"is not among available_node_types; {hint}"
        return
    least = sum(entry.get("min_workers", 0) for entry in types.values())
    if least > cluster["max_workers"]:
        yield ("max_workers",), f"is less than the {least} that the types' min_workers add up to; raise it"
    settings = FleetSettings.of(cluster)
    for key, names in (("prices", settings.prices), ("cards", settings.cards)):
        for name in names:
            if name not in types:
                yield ("provider", "fleet", key, name), f"is not a node type; {suggestion(name, list(types))}"
