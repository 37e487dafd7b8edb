"""Ray's own set-up of keys, roles and networks, with what it gets wrong put right."""

import copy

from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.aws._ray import bootstrap_aws
from rayfleet_provider.clouds.aws.api import BOTO_ERRORS, Api, translate
from rayfleet_provider.clouds.aws.offerings import type_facts, with_template
from rayfleet_provider.clouds.rented import listed_zones, node_configs
from rayfleet_provider.errors import BadConfig

IMAGES_KEY = "resolved_images"  # under `provider`: the image that each alias named at `ray up`
_ALIAS = "resolve:ssm:"
# Ray's default is Ubuntu 18.04, in 15 regions. This has current NVIDIA drivers and Docker.
_DEFAULT_IMAGE = (
    _ALIAS + "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)


def bootstrap(api: Api, cluster: Config) -> Config:
    cluster = copy.deepcopy(cluster)
    provider = cluster["provider"]
    cluster.setdefault("auth", {}).setdefault("ssh_user", "ubuntu")
    if zones := listed_zones(provider):
        provider["availability_zone"] = ",".join(zones)
    else:
        provider.pop("availability_zone", None)
    for _, node_config in node_configs(cluster):
        if "SubnetId" in node_config:  # Ray would launch in another subnet
            node_config["SubnetIds"] = [node_config.pop("SubnetId")]
        _name_image(api, node_config, provider.setdefault(IMAGES_KEY, {}))
    try:
        done: Config = bootstrap_aws(cluster)
    except BOTO_ERRORS as error:
        raise translate(error) from error
    for (at, before), (_, after) in zip(node_configs(cluster), node_configs(done), strict=True):
        _mend(api, str(at[1]), before, after)
    return done


def _mend(api: Api, type_name: str, before: Config, after: Config) -> None:
    """Correct what Ray's set-up made of one `node_config`."""
    if "UserData" not in before:  # a template's is already base64, and would be encoded again
        after.pop("UserData", None)
    zone = after.get("Placement", {}).get("AvailabilityZone")
    if zone and "NetworkInterfaces" not in after:
        after["SubnetIds"] = _subnets_in(api, zone, after["SubnetIds"], type_name)


def _name_image(api: Api, node_config: Config, images: dict[str, str]) -> None:
    """Give the type an image, and note in `images` which one its alias names today.

    The alias stays in `node_config`, or `ray up` would replace the head each time a new image came out.
    """
    settings = with_template(api, node_config)
    image = settings.get("ImageId", "")
    if image.lower() in ("", "latest_dlami"):
        arm = "arm64" in type_facts(api, settings)["ProcessorInfo"]["SupportedArchitectures"]
        image = _DEFAULT_IMAGE.format("arm64" if arm else "x86_64")
        node_config["ImageId"] = image
    if image.startswith(_ALIAS) and image not in images:  # the head's role may not read parameters
        try:
            reply = api.call("ssm", "get_parameter", Name=image.removeprefix(_ALIAS))
        except BadConfig as error:
            raise BadConfig(f"{image} names no image in this region; set ImageId to an AMI's id.") from error
        images[image] = reply["Parameter"]["Value"]


def _subnets_in(api: Api, zone: str, subnet_ids: list[str], type_name: str) -> list[str]:
    subnets = api.items("ec2", "describe_subnets", "Subnets", SubnetIds=subnet_ids)
    there = {subnet["SubnetId"] for subnet in subnets if subnet["AvailabilityZone"] == zone}
    if not there:
        raise BadConfig(
            f"Node type {type_name!r} has no subnet in {zone}, its Placement.AvailabilityZone; "
            "change that, its SubnetIds or provider.availability_zone."
        )
    return [subnet for subnet in subnet_ids if subnet in there]
