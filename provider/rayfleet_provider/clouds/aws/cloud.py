"""EC2 behind the Cloud protocol."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rayfleet.specs.fields import InvalidFields
from rayfleet_provider.cloud import CLUSTER_TAG, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.aws import bootstrap, check, offerings
from rayfleet_provider.clouds.aws.api import Api, WrongState
from rayfleet_provider.clouds.rented import RentedCloud, listed_zones
from rayfleet_provider.errors import BadConfig, InstanceNotFound, try_all
from rayfleet_provider.tags import HEAD, KIND

_MOST_IDS = 1000  # in one call, and in one page
_NAME_TAG = "ray-node-name"
_ANYWHERE = "default"
_STATES = {
    "pending": State.PENDING,
    "running": State.RUNNING,
    "stopping": State.STOPPING,
    "stopped": State.STOPPED,
    "shutting-down": State.ENDING,
}


class _TooNew(InstanceNotFound):
    """EC2 denies an instance that we have just launched."""


class AwsCloud(RentedCloud):
    caches_stopped_nodes = True

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._api = Api(self)

    @classmethod
    def check(cls, cluster: Config) -> None:
        if problems := list(check.problems(cluster)):
            raise InvalidFields(problems)

    def bootstrap(self, cluster: Config) -> Config:
        return bootstrap.bootstrap(self._api, cluster)

    def describe(self, node_config: Config) -> Offering:
        return offerings.describe(self._api, self.retry, self.provider, node_config)

    def zones(self, node_config: Config) -> Sequence[str]:
        if "NetworkInterfaces" in node_config:
            return [_ANYWHERE]
        if "SubnetId" in node_config:
            return [node_config["SubnetId"]]
        return node_config.get("SubnetIds") or listed_zones(self.provider) or [_ANYWHERE]

    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        request = {name: value for name, value in node_config.items() if name != "SubnetIds"}
        if "NetworkInterfaces" in request:
            request.pop("SecurityGroupIds", None)  # Ray's bootstrap copied them here
        elif zone.startswith("subnet-"):
            request["SubnetId"] = zone
        elif zone != _ANYWHERE:
            request["Placement"] = {"AvailabilityZone": zone, **request.get("Placement", {})}
        if image := self.provider.get(bootstrap.IMAGES_KEY, {}).get(request.get("ImageId")):
            request["ImageId"] = image
        if tags.get(KIND) != HEAD:  # so that a worker's power-off ends its disk's billing too
            request.setdefault("InstanceInitiatedShutdownBehavior", "terminate")
        request["TagSpecifications"] = _with_tags(request.get("TagSpecifications", []), tags)
        request |= {"MinCount": 1, "MaxCount": count, "ClientToken": key}
        reply = self._api.call("ec2", "run_instances", **request)
        return self._remember([_instance(each, tags) for each in reply["Instances"]])

    def _list(self) -> Iterator[Instance]:
        filters = [
            {"Name": f"tag:{CLUSTER_TAG}", "Values": [re.sub(r"([*?\\])", r"\\\1", self.cluster_name)]},
            {"Name": "instance-state-name", "Values": list(_STATES)},
        ]
        pages = self._api.items(
            "ec2", "describe_instances", "Reservations", Filters=filters, MaxResults=_MOST_IDS
        )
        return (_instance(each, {}) for reservation in pages for each in reservation["Instances"])

    def tag(self, instance_id: str, tags: Tags) -> None:
        self._our(instance_id)
        self._about(instance_id, "create_tags", Resources=[instance_id], Tags=_pairs(tags))

    def terminate(self, instance_ids: Sequence[str]) -> None:
        self._end("terminate_instances", instance_ids)

    def stop(self, instance_ids: Sequence[str]) -> None:
        self._end("stop_instances", instance_ids)

    def resume(self, instance_id: str) -> None:
        def start() -> None:
            try:
                self._about(instance_id, "start_instances", InstanceIds=[instance_id])
            except WrongState:
                if self._is_gone(instance_id):
                    raise InstanceNotFound(f"{instance_id} has been terminated.") from None
                raise

        self._our(instance_id)
        self.retry.call(start, on=(WrongState,))  # it may still be stopping

    def _end(self, operation: str, instance_ids: Sequence[str]) -> None:
        ours = [each.id for each in self._ours(instance_ids)]
        batches = (ours[start : start + _MOST_IDS] for start in range(0, len(ours), _MOST_IDS))
        try_all(partial(self._end_batch, operation, batch) for batch in batches)

    def _end_batch(self, operation: str, batch: list[str]) -> None:
        if len(batch) == 1:
            self._end_one(operation, batch[0])
            return
        try:
            self._api.call("ec2", operation, InstanceIds=batch)
        except (InstanceNotFound, WrongState, BadConfig):  # one bad id fails them all
            half = len(batch) // 2
            try_all(partial(self._end_batch, operation, part) for part in (batch[:half], batch[half:]))

    def _end_one(self, operation: str, instance_id: str) -> None:
        try:
            self._about(instance_id, operation, InstanceIds=[instance_id])
        except _TooNew:
            raise
        except InstanceNotFound:
            pass
        except WrongState:
            if not self._is_gone(instance_id):
                raise

    def _about(self, instance_id: str, operation: str, **parameters: Any) -> None:
        """Make a call about one instance, and repeat it while EC2 denies that a new one exists."""

        def attempt() -> None:
            try:
                self._api.call("ec2", operation, **parameters)
            except InstanceNotFound as error:
                if self._is_new(instance_id):
                    raise _TooNew(f"EC2 does not show the new instance {instance_id} yet.") from error
                raise

        self.retry.call(attempt, on=(_TooNew,))

    def _is_gone(self, instance_id: str) -> bool:
        return all(each.id != instance_id or each.state is State.ENDING for each in self.instances())


def _pairs(tags: Tags) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in sorted(tags.items())]


def _with_tags(specifications: list[Config], tags: Tags) -> list[Config]:
    """The user's tags are kept, but cannot replace those by which the cluster finds its machines."""
    merged = {"Name": tags[_NAME_TAG]} if _NAME_TAG in tags else {}
    for specification in specifications:
        if specification.get("ResourceType") == "instance":
            merged |= {tag["Key"]: tag.get("Value", "") for tag in specification.get("Tags", ())}
    others = [each for each in specifications if each.get("ResourceType") != "instance"]
    return [{"ResourceType": "instance", "Tags": _pairs({**merged, **tags})}, *others]


def _instance(data: Config, launched_with: Tags) -> Instance:
    tags = {tag["Key"]: tag.get("Value", "") for tag in data.get("Tags", ())} | dict(launched_with)
    if name := tags.pop("Name", None):  # where Ray's own provider keeps it
        tags.setdefault(_NAME_TAG, name)
    state = _STATES.get(data["State"]["Name"], State.ENDING)
    spot = data.get("InstanceLifecycle") == "spot"
    return Instance(
        id=data["InstanceId"],
        state=State.DEAD if spot and state is State.STOPPED else state,
        tags=tags,
        private_ip=data.get("PrivateIpAddress") or None,
        public_ip=data.get("PublicIpAddress") or None,
        zone=data.get("Placement", {}).get("AvailabilityZone"),
        launched_at=data["LaunchTime"].timestamp(),
        can_stop=not spot and data.get("RootDeviceType") != "instance-store",
    )
