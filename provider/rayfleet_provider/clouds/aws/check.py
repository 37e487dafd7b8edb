"""What EC2 would refuse in a cluster file, or what would leak a machine."""

import re
from functools import cache
from typing import Any

import botocore.session

from rayfleet.specs.cluster import Problems
from rayfleet.specs.fields import FieldPath
from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.rented import listed_zones, node_configs, provider_problems
from rayfleet_provider.clouds.shapes import Shape, misfits

_TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "list": (list,),
    "string": (str,),
    "integer": (int,),
    "long": (int,),
    "double": (float, int),
    "boolean": (bool,),
}
_CLIENT_OPTIONS = {
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "endpoint_url",
    "verify",
}
_OURS = "is set by rayfleet at each launch; remove it"
_REFUSED = {
    "MinCount": _OURS,
    "MaxCount": _OURS,
    "ClientToken": _OURS,
    "DryRun": "would launch nothing; remove it",
    "DisableApiTermination": "would keep `down` from ending the machine; remove it",
    "SecurityGroups": "cannot be combined with a subnet; give the groups' ids as SecurityGroupIds",
}


def problems(cluster: Config) -> Problems:
    yield from _account_problems(cluster["provider"])
    auth = cluster.get("auth")
    own_key = isinstance(auth, dict) and "ssh_private_key" in auth
    for at, node_config in node_configs(cluster):
        if found := list(_misfits(node_config, at)):
            yield from found
        else:
            yield from _contradictions(node_config, at, own_key)


def _account_problems(provider: Config) -> Problems:
    yield from provider_problems(provider, "aws_credentials", "key_pair", "security_group")
    keys = provider.get("aws_credentials", {})
    if not isinstance(keys, dict) or keys.keys() - _CLIENT_OPTIONS:
        yield ("provider", "aws_credentials"), f"should be a mapping of {', '.join(sorted(_CLIENT_OPTIONS))}"
    region = provider.get("region")
    if not isinstance(region, str) or not re.fullmatch(r"[a-z]+(-[a-z]+)+-[0-9]+", region):
        yield ("provider", "region"), "should name one AWS region, such as us-east-1"
    elif stray := [zone for zone in listed_zones(provider) if not zone.startswith(region)]:
        fix = f"write zones of that region in one text, such as {region}a,{region}b"
        yield ("provider", "availability_zone"), f"{stray[0]!r} is not in {region}; {fix}"
    if provider.get("cloudwatch"):
        fix = "remove it, and use `setup_commands` for the agent"
        yield ("provider", "cloudwatch"), f"is not supported; {fix}"


def _misfits(node_config: Config, at: FieldPath) -> Problems:
    fields = dict(_request().members)
    fields["SubnetIds"] = fields["SecurityGroupIds"]  # Ray's own field; also a list of texts
    template = node_config.get("LaunchTemplate")
    if isinstance(template, dict) and "Version" in template:  # Ray takes a number too
        node_config = node_config | {"LaunchTemplate": template | {"Version": str(template["Version"])}}
    return misfits(node_config, Shape((dict,), fields), _shape, at)


def _contradictions(node_config: Config, at: FieldPath, own_key: bool) -> Problems:
    for key, problem in _REFUSED.items():
        if node_config.get(key):
            yield (*at, key), problem
    given = node_config.keys()
    if not given & {"InstanceType", "LaunchTemplate"}:
        yield (*at, "InstanceType"), "is required; add one, such as g5.xlarge"
    yield from _network_problems(node_config, at)
    if own_key and not given & {"KeyName", "UserData", "LaunchTemplate"}:
        fix = "add the name of that key's EC2 key pair"
        yield (*at, "KeyName"), f"is required with auth.ssh_private_key; {fix}"
    spot_options = node_config.get("InstanceMarketOptions", {}).get("SpotOptions", {})
    if spot_options.get("SpotInstanceType") == "persistent":
        where = (*at, "InstanceMarketOptions", "SpotOptions", "SpotInstanceType")
        yield where, "persistent would rent a new machine after each is ended; write one-time"


def _network_problems(node_config: Config, at: FieldPath) -> Problems:
    given = node_config.keys()
    if given >= {"SubnetId", "SubnetIds"}:
        yield (*at, "SubnetId"), "is given beside SubnetIds; keep only SubnetIds"
    if node_config.get("SubnetIds") == []:
        yield (*at, "SubnetIds"), "is empty; name a subnet, or remove it to use any"
    if "NetworkInterfaces" in given:
        for key in sorted(given & {"SubnetId", "SubnetIds", "SecurityGroupIds"}):
            yield (*at, key), "is given beside NetworkInterfaces; give each interface its SubnetId and Groups"
        for index, interface in enumerate(node_config["NetworkInterfaces"]):
            if not (interface.get("SubnetId") and interface.get("Groups")):
                yield (*at, "NetworkInterfaces", index), "needs both SubnetId and Groups; add them"


@cache
def _request() -> Any:
    return botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances").input_shape


def _shape(described: Any) -> Shape:
    if isinstance(described, Shape):
        return described
    types = _TYPES.get(described.type_name, ())
    return Shape(types, getattr(described, "members", {}), getattr(described, "member", None))
