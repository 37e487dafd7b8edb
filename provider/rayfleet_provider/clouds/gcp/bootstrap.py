"""Ray's own set-up of the service account, the key and the network, step by step under our retries."""

import copy
from collections.abc import Callable
from typing import Any

from rayfleet.specs.settings import FleetSettings
from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.gcp import _ray, bodies
from rayfleet_provider.clouds.gcp.api import GOOGLE_ERRORS, Api, translate
from rayfleet_provider.clouds.rented import listed_zones, node_configs
from rayfleet_provider.errors import BadConfig, CloudError, Denied, InstanceNotFound, Throttled
from rayfleet_provider.notices import warn

TPU_ZONES_KEY = "tpu_zones"  # under `provider`: those of its zones that have TPUs, if the file wants any
_SIGNER = "roles/iam.serviceAccountTokenCreator"


def bootstrap(api: Api, cluster: Config) -> Config:
    cluster = copy.deepcopy(cluster) | {"head_node": {}}  # Ray adds `head_node` to the head's settings alone
    provider = cluster["provider"]
    cluster.setdefault("auth", {}).setdefault("ssh_user", "ubuntu")
    _check_project(api, provider["project_id"])
    if any(bodies.is_tpu(node_config) for _, node_config in node_configs(cluster)):
        provider |= {_ray.HAS_TPU_PROVIDER_FIELD: True, TPU_ZONES_KEY: _tpu_zones(api, provider)}
    if not _has_own_account(cluster["available_node_types"][cluster["head_node_type"]]["node_config"]):
        cluster = _step(
            api, _ray.configure_iam_role, cluster, api.service("cloudresourcemanager"), api.service("iam")
        )
        _let_head_sign(api, cluster)
    compute = api.service("compute")
    cluster = _step(api, _ray.configure_key_pair, cluster, compute)
    try:
        return _step(api, _ray.configure_subnet, cluster, compute)
    except (KeyError, NotImplementedError):
        raise BadConfig(
            f"The project has no subnetwork in {provider['region']}; create one, or give each node type "
            "its networkInterfaces."
        ) from None


def _let_head_sign(api: Api, cluster: Config) -> None:
    """Let Ray's account sign as itself, and as no other, so that nodes reach `fleet.storage` by links."""
    storage = FleetSettings.of(cluster).storage
    if storage is None or not storage.url.startswith("gs://") or storage.credentials or not storage.direct:
        return
    email = cluster["head_node"]["serviceAccounts"][0]["email"]
    account = f"projects/{cluster['provider']['project_id']}/serviceAccounts/{email}"
    member = f"serviceAccount:{email}"
    try:
        policy = api.call(
            "iam.projects.serviceAccounts.getIamPolicy", resource=account, options_requestedPolicyVersion=3
        )
        bindings = policy.setdefault("bindings", [])
        if not any(_grants(each, member) for each in bindings):
            bindings.append({"role": _SIGNER, "members": [member]})
            api.call("iam.projects.serviceAccounts.setIamPolicy", resource=account, body={"policy": policy})
    except CloudError as error:
        warn(f"Until {email} has {_SIGNER} on itself, stored data passes through the head. {error}")


def _grants(binding: Config, member: str) -> bool:
    return binding["role"] == _SIGNER and member in binding.get("members", ()) and "condition" not in binding


def _check_project(api: Api, project: str) -> None:
    """Refuse a project that cannot be seen. Ray would try to create it, even after a typing error."""
    try:
        api.call("cloudresourcemanager.projects.get", projectId=project)
    except (Denied, InstanceNotFound) as error:
        raise Denied(
            f"provider.project_id {project!r} does not exist, or you may not use it. {error}"
        ) from error


def _tpu_zones(api: Api, provider: Config) -> list[str]:
    pages = api.pages("tpu.projects.locations.list", name=f"projects/{provider['project_id']}")
    served = {location["locationId"] for page in pages for location in page.get("locations", ())}
    zones = [zone for zone in listed_zones(provider) if zone in served]
    if not zones:
        raise BadConfig(f"provider.availability_zone has no TPUs; choose from {', '.join(sorted(served))}.")
    return zones


def _has_own_account(head: Config) -> bool:
    accounts = head.get("serviceAccounts") or [head.get("serviceAccount", {})]
    return any(
        each.get("email") and _ray.DEFAULT_SERVICE_ACCOUNT_ID not in each["email"] for each in accounts
    )


def _step(api: Api, step: Callable[..., Config], *arguments: Any) -> Config:
    def attempt() -> Config:
        try:
            return step(*arguments)
        except PermissionError as error:
            raise BadConfig(f"The SSH key cannot be saved: {error}") from error
        except GOOGLE_ERRORS as error:
            refusal = translate(error)
            if isinstance(refusal, BadConfig) and _ray.DEFAULT_SERVICE_ACCOUNT_ID in str(refusal):
                refusal = Throttled(str(refusal))  # for a while, a new account cannot be given roles
            raise refusal from error

    return api.cloud.retry.call(attempt)
