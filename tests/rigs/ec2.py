"""EC2, IAM, SSM and the price list: moto behind a proxy that injects faults and mends its differences.

with FakeEc2() as ec2:  # sets AWS_ENDPOINT_URL; `ec2.environment` is for other processes
    ec2.no_capacity.add("us-east-1a")
"""

import json
import re
import time
from fnmatch import fnmatchcase
from functools import cache
from urllib.parse import parse_qsl, urlencode
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import boto3

from rigs.ec2_gce_wire import FakeService, Refusal, loopback

ACCOUNT = "123456789012"
NEWEST_IMAGE = "ami-0123456789abcdef0"  # what AWS's public parameters name
_XML = "text/xml"
_JSON = "application/x-amz-json-1.1"


@cache
def _moto():
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.test import Client

    return Client(DomainDispatcherApplication(create_backend_app), use_cookies=False)


class FakeEc2(FakeService):
    """One at a time in a process, as moto's state is global."""

    def __init__(self, clock=time.time, host="127.0.0.1", *, region="us-east-1", role=True):
        super().__init__(clock, host)
        self.region = region
        self.on_launch = lambda instance_id: None  # also on start; may return the instance's address
        self.on_halt = lambda instance_id, for_good: None  # on stop and on terminate
        self.no_capacity = set()  # of zones, instance types, or (zone, type)
        self.room = None  # how many more instances fit
        self.lag = 0  # seconds for which a new instance's existence is denied
        self.stop_takes = 0  # seconds
        self.page_size = 1000
        self.prices = {}  # by instance type
        self.spot_prices = {}  # by (zone, instance type)
        self.images = {NEWEST_IMAGE}
        self.policies = []  # attached to roles
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.url,
            "MOTO_EC2_LOAD_DEFAULT_AMIS": "false",  # slow to make, and `self.images` is what counts
        }
        self._role = role
        self._numbers = {}
        self._born, self._stopped, self._addresses, self._tokens, self._crowd = {}, {}, {}, {}, {}

    def __enter__(self):
        from moto.ec2.models import ec2_backends
        from moto.iam.models import iam_backends
        from ray.autoscaler._private.aws import config, utils

        super().__enter__()
        for backends in (ec2_backends, iam_backends):
            backends[ACCOUNT].clear()
        for cached in (utils.resource_cache, utils.client_cache, config._get_subnets_or_die):
            cached.cache_clear()  # these remember the last fake's address
        self.backend = ec2_backends[ACCOUNT][self.region]
        self.images |= set(config.DEFAULT_AMI.values())  # Ray's own provider uses these
        if self._role:  # Ray's bootstrap waits 30 s after making it
            iam = iam_backends[ACCOUNT]["global"]
            iam.create_role("ray-autoscaler-v1", "{}", "/", None, "", [], "3600")
            iam.create_instance_profile("ray-autoscaler-v1", "/", ["ray-autoscaler-v1"])
        return self

    def client(self, service="ec2"):
        return boto3.client(service, self.region, endpoint_url=self.url)

    def instances(self, *states):
        """The truth, whatever the faults: ids of the instances in these states (default: not terminated)."""
        with self.lock:
            found = {each.id: each.state for each in self.backend.all_instances()}
            found |= {name: state for name, (state, _) in self._crowd.items()}
        wanted = states or ("running", "stopped")
        return sorted(name for name, state in found.items() if state in wanted)

    def instance(self, instance_id):
        return self.backend.get_instance(instance_id)

    def tags(self, instance_id):
        return {tag["key"]: tag["value"] for tag in self.instance(instance_id).get_tags()}

    def crowd(self, count, tags):
        """Running instances that can only be listed and terminated; moto is too slow for a thousand."""
        names = [f"i-c{len(self._crowd) + number:016x}" for number in range(count)]
        self._crowd |= dict.fromkeys(names, ("running", tags))
        return names

    def forget(self, name):
        """One of the crowd, as EC2 does an hour after a termination."""
        del self._crowd[name]

    def power_off(self, instance_id):
        """As `shutdown -h now` on the instance does."""
        instance = self.instance(instance_id)
        ends = instance.instance_initiated_shutdown_behavior == "terminate"
        instance.terminate() if ends else instance.stop()
        self.on_halt(instance_id, ends)

    def throttle(self, seconds):
        self.refuse("*", 503, "RequestLimitExceeded", "Request limit exceeded.", seconds=seconds)

    def answer(self, method, path, headers, body):
        if path.startswith("/latest/"):  # the metadata server, with no notice to give
            return (200, "text/plain", b"token") if method == "PUT" else (404, "text/plain", b"")
        target = headers.get("X-Amz-Target")
        given = json.loads(body) if target else dict(parse_qsl(body.decode(), keep_blank_values=True))
        operation = target.split(".")[-1] if target else given["Action"]

        def forward(parameters):
            passed = {name: value for name, value in headers.items() if name.lower() != "content-length"}
            data = body if target else urlencode(parameters)
            reply = _moto().open(path, method=method, headers=passed, data=data)
            return reply.status_code, reply.content_type, reply.data

        mend = getattr(self, "_" + re.sub(r"\B([A-Z])", r"_\1", operation).lower(), None)
        try:
            return self.perform(operation, given, lambda: mend(given, forward) if mend else forward(given))
        except Refusal as refusal:
            if target:
                error = {"__type": refusal.code, "message": refusal.message}
                return refusal.status, _JSON, json.dumps(error).encode()
            error = f"<Error><Code>{refusal.code}</Code><Message>{escape(refusal.message)}</Message></Error>"
            if "/iam/" in headers["Authorization"]:
                return refusal.status, _XML, f"<ErrorResponse>{error}</ErrorResponse>".encode()
            return refusal.status, _XML, f"<Response><Errors>{error}</Errors></Response>".encode()

    def _run_instances(self, given, forward):
        from moto.ec2.models.instance_types import INSTANCE_TYPES

        subnet = given.get("SubnetId") or given.get("NetworkInterface.1.SubnetId")
        zone = given.get("Placement.AvailabilityZone", self.region + "a")
        zone = self.backend.get_subnet(subnet).availability_zone if subnet else zone
        token, kind = given["ClientToken"], given["InstanceType"]
        if len(token) > 64 or not token.isascii():
            raise Refusal(400, "InvalidParameterValue", "The client token is too long.")
        if earlier := self._tokens.get((token, zone)):
            if earlier[0] != given:
                raise Refusal(400, "IdempotentParameterMismatch")
            return earlier[1]
        _check_tags(given)
        if given["ImageId"] not in self.images:
            raise Refusal(400, "InvalidAMIID.NotFound", f"The image id '[{given['ImageId']}]' does not exist")
        if kind not in INSTANCE_TYPES:
            raise Refusal(400, "InvalidParameterValue", f"Invalid value '{kind}' for InstanceType.")
        count = int(given["MaxCount"]) if self.room is None else min(self.room, int(given["MaxCount"]))
        self._check_capacity(zone, kind, fits=count >= int(given["MinCount"]))
        status, _, xml = reply = forward(given | {"MinCount": count})
        if status != 200:
            return reply
        self.room = None if self.room is None else self.room - count
        root = _parse(xml)
        for item in root.find("instancesSet"):
            name = item.findtext("instanceId")
            self._born[name] = self.clock()
            self._addresses[name] = self.on_launch(name)
            self._dress(item, "pending")
        reply = 200, _XML, ElementTree.tostring(root)
        self._tokens[token, zone] = given, reply
        return reply

    def _check_capacity(self, zone, kind, fits=True):
        if not fits or {zone, kind, (zone, kind)} & self.no_capacity:
            message = f"We currently do not have sufficient {kind} capacity in {zone}."
            raise Refusal(500, "InsufficientInstanceCapacity", message)

    def _describe_instances(self, given, forward):
        named = _numbered(given, "InstanceId")
        if named and "MaxResults" in given:
            raise Refusal(400, "InvalidParameterCombination")
        self._check_known(named)
        filters = {
            name: _numbered(given, key.removesuffix("Name") + "Value")
            for key, name in given.items()
            if re.fullmatch(r"Filter\.\d+\.Name", key)
        }
        status, _, xml = reply = forward({"Action": "DescribeInstances", "Version": given["Version"]})
        if status != 200:
            return reply
        items = _parse(xml).findall("reservationSet/item/instancesSet/item")
        items += [_crowd_item(name, *facts, self.region) for name, facts in self._crowd.items()]
        for item in items:
            self._dress(item, "stopping" if self._stopping(item.findtext("instanceId")) else None)
        items = [
            item
            for item in items
            if not self._hidden(name := item.findtext("instanceId"))
            and (not named or name in named)
            and all(_matches(item, *each) for each in filters.items())
        ]
        start = int(given.get("NextToken", 0))
        end = start + min(self.page_size, int(given.get("MaxResults", 1000)))
        page = "".join(ElementTree.tostring(item, "unicode") for item in items[start:end])
        more = f"<nextToken>{end}</nextToken>" if end < len(items) else ""
        reservation = f"<item><instancesSet>{page}</instancesSet></item>" if page else ""
        return _result("DescribeInstances", f"<reservationSet>{reservation}</reservationSet>{more}")

    def _terminate_instances(self, given, forward):
        named = _numbered(given, "InstanceId")
        if len(named) > 1000:
            raise Refusal(400, "InvalidParameterValue", "At most 1000 instance ids.")
        self._check_known(named)
        for name in self._crowd.keys() & named:
            self._crowd[name] = "terminated", self._crowd[name][1]
        real = [name for name in named if name not in self._crowd]
        if not real:
            return _result("TerminateInstances", "<instancesSet/>")
        rest = {key: value for key, value in given.items() if value not in self._crowd}
        rest = {key: value for key, value in rest.items() if not key.startswith("InstanceId")}
        reply = forward(rest | {f"InstanceId.{number}": name for number, name in enumerate(real, 1)})
        for name in real if reply[0] == 200 else ():
            self._stopped.pop(name, None)
            self.on_halt(name, True)
        return reply

    def _stop_instances(self, given, forward):
        self._check_known(named := _numbered(given, "InstanceId"))
        if any(self.instance(name).lifecycle == "spot" for name in named):
            raise Refusal(400, "UnsupportedOperation", "You can't stop a one-time Spot Instance.")
        if any(self.instance(name).state == "terminated" for name in named):
            raise Refusal(400, "IncorrectInstanceState")
        for name in named:
            self._stopped.setdefault(name, self.clock())
            self.on_halt(name, False)
        return forward(given)

    def _start_instances(self, given, forward):
        self._check_known(named := _numbered(given, "InstanceId"))
        for instance in map(self.instance, named):
            if instance.state == "terminated" or self._stopping(instance.id):
                raise Refusal(400, "IncorrectInstanceState", "It is not in a state from which it can start.")
            self._check_capacity(instance.availability_zone, instance.instance_type)
        for name in named:
            self._stopped.pop(name, None)
            if self.instance(name).state == "stopped":
                self._addresses[name] = self.on_launch(name)
        return forward(given)

    def _create_tags(self, given, forward):
        _check_tags(given)
        self._check_known([name for name in _numbered(given, "ResourceId") if name.startswith("i-")])
        return forward(given)

    def _describe_spot_price_history(self, given, _):
        rows = "".join(
            f"<item><availabilityZone>{zone}</availabilityZone><instanceType>{kind}</instanceType>"
            f"<spotPrice>{price:f}</spotPrice><timestamp>2025-01-01T00:00:00Z</timestamp></item>"
            for (zone, kind), price in self.spot_prices.items()
            if kind in _numbered(given, "InstanceType")
        )
        return _result("DescribeSpotPriceHistory", f"<spotPriceHistorySet>{rows}</spotPriceHistorySet>")

    def _get_products(self, given, _):
        terms = {each["Field"]: each["Value"] for each in given["Filters"]}
        price = self.prices.get(terms["instanceType"]) if terms["regionCode"] == self.region else None
        dimension = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price or 0:.10f}"}}
        product = {"terms": {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}}}
        return 200, _JSON, json.dumps({"PriceList": [json.dumps(product)] if price else []}).encode()

    def _get_parameter(self, given, _):
        if not given["Name"].startswith("/aws/service/"):
            raise Refusal(400, "ParameterNotFound")
        return 200, _JSON, json.dumps({"Parameter": {"Name": given["Name"], "Value": NEWEST_IMAGE}}).encode()

    def _attach_role_policy(self, given, _):
        self.policies.append(given["PolicyArn"])  # moto takes seconds to load AWS's own policies
        return _result("AttachRolePolicy", "")

    def _hidden(self, name):
        return name in self._born and self.clock() < self._born[name] + self.lag

    def _stopping(self, name):
        return name in self._stopped and self.clock() < self._stopped[name] + self.stop_takes

    def _check_known(self, names):
        known = {each.id for each in self.backend.all_instances()} | self._crowd.keys()
        if unknown := [name for name in names if name not in known or self._hidden(name)]:
            message = f"The instance ID '{', '.join(unknown)}' does not exist"
            raise Refusal(400, "InvalidInstanceID.NotFound", message)

    def _dress(self, item, state):
        # moto invents public addresses that belong to someone, so all are replaced by loopback ones.
        name = item.findtext("instanceId")
        number = self._numbers.setdefault(name, len(self._numbers))
        for field, block in (("privateIpAddress", 77), ("ipAddress", 78)):
            element = item.find(field)
            address = self._addresses.get(name) or loopback(block, number)
            (ElementTree.SubElement(item, field) if element is None else element).text = address
        if state:
            item.find("instanceState/name").text = state
        if state == "pending" and (public := item.find("ipAddress")) is not None:
            item.remove(public)  # it comes later


def _parse(xml):
    return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", xml))


def _result(operation, content):
    return 200, _XML, f"<{operation}Response>{content}</{operation}Response>".encode()


def _numbered(given, prefix):
    return [value for key, value in given.items() if key.rpartition(".")[0] == prefix]


def _check_tags(given):
    if any(re.search(r"Tag\.\d+\.Value$", key) and len(value) > 256 for key, value in given.items()):
        raise Refusal(400, "InvalidParameterValue", "Tag value exceeds the maximum length of 256 characters")


def _matches(item, name, values):
    """A filter's values are patterns: * and ? are wild unless a backslash precedes them."""
    if name.startswith("tag:"):
        found = [
            tag.findtext("value") for tag in item.iterfind("tagSet/item") if tag.findtext("key") == name[4:]
        ]
    else:
        paths = {"instance-state-name": "instanceState/name", "client-token": "clientToken"}
        found = [item.findtext((paths | {"instance-id": "instanceId"})[name], "")]
    patterns = [re.sub(r"\\(.)|(\[)", lambda match: f"[{match[1] or match[2]}]", value) for value in values]
    return any(fnmatchcase(text, pattern) for text in found for pattern in patterns)


def _crowd_item(name, state, tags, region):
    pairs = "".join(f"<item><key>{key}</key><value>{value}</value></item>" for key, value in tags.items())
    return ElementTree.fromstring(
        f"<item><instanceId>{name}</instanceId><instanceState><name>{state}</name></instanceState>"
        f"<placement><availabilityZone>{region}a</availabilityZone></placement>"
        f"<launchTime>2025-01-01T00:00:00Z</launchTime><tagSet>{pairs}</tagSet></item>"
    )
