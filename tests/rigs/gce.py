"""Compute Engine, the little of IAM that Ray's bootstrap uses, and a metadata server.

Requests and replies are checked against the discovery documents. Calls are named by the last two parts of
their ids, such as `instances.insert`.
"""

import json
import re
import time
import uuid
from datetime import UTC, datetime
from itertools import count
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

from google.oauth2.credentials import Credentials

from rigs import gce_discovery
from rigs.ec2_gce_wire import FakeService, Refusal, loopback

TOKEN = "testing"
_ROOT = "https://www.googleapis.com/compute/v1/projects"
_BUILT_IN = {"g2-standard-8": ("nvidia-l4", 1), "a2-ultragpu-2g": ("nvidia-a100-80gb", 2)}


class FakeGce(FakeService):
    def __init__(self, clock=time.time, host="127.0.0.1", *, project="test-project", region="us-central1"):
        super().__init__(clock, host)
        self.project, self.region = project, region
        self.vms = {}  # by name
        self.templates = {}  # properties, by name
        self.no_capacity = set()  # of zones
        self.not_offered = set()  # of (zone, machine or accelerator type)
        self.unreachable = set()  # of zones
        self.room = None  # how many more machines fit
        self.lag = 0  # seconds for which lists leave a new machine out
        self.takes = {}  # seconds until an operation is done, by call
        self.page_size = 500
        self.accounts, self.policy = {}, {"bindings": []}
        self.account_policies = {}  # by email
        self.project_metadata = {"fingerprint": "0"}
        self.metadata = {}  # what the metadata server gives, by path under instance/
        self.environment = {
            **{
                f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}": f"{self.url}/{api}/"
                for api in ("tpu", "iam")
            },
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER": f"{self.url}/cloudresourcemanager/",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{self.url}/compute/v1/",
            "GCE_METADATA_HOST": urlsplit(self.url).netloc,
            "NO_GCE_CHECK": "true",
        }
        self._numbers = count()
        self._operations, self._unfinished, self._by_request, self._born = {}, [], {}, {}

    def __enter__(self):
        super().__enter__()
        self._exits.enter_context(mock.patch("google.auth.default", return_value=(Credentials(TOKEN), None)))
        return self

    def throttle(self, seconds):
        self.refuse("*", 403, "rateLimitExceeded", "Rate Limit Exceeded", seconds=seconds)

    def add_vm(self, name, zone, labels, **fields):
        number = next(self._numbers)
        self.vms[name] = fields | {
            "name": name,
            "zone": f"{_ROOT}/{self.project}/zones/{zone}",
            "status": "RUNNING",
            "labels": labels,
            "labelFingerprint": str(number),
            "creationTimestamp": self._now(),
            "networkInterfaces": [
                {"networkIP": loopback(77, number), "accessConfigs": [{"natIP": loopback(78, number)}]}
            ],
        }
        return self.vms[name]

    def relabel(self, name, labels):
        self.vms[name] |= {"labels": labels, "labelFingerprint": str(next(self._numbers))}

    def preempt(self, name):
        if self.vms[name]["scheduling"].get("instanceTerminationAction") == "DELETE":
            del self.vms[name]
        else:
            self.vms[name]["status"] = "TERMINATED"

    def catch_up(self):
        with self.lock:
            for entry in [entry for entry in self._unfinished if entry[0] <= self.clock()]:
                self._unfinished.remove(entry)
                entry[1]()

    def answer(self, verb, path, headers, body):
        url = urlsplit(path)
        if url.path.startswith("/computeMetadata/"):
            value = self.metadata.get(url.path.partition("/instance/")[2])
            known = value and headers.get("Metadata-Flavor") == "Google"
            return (200, "text/plain", value.encode()) if known else (404, "text/plain", b"")
        try:
            if headers.get("Authorization") != f"Bearer {TOKEN}":
                raise Refusal(401, "authError", "Invalid Credentials")
            query, content = dict(parse_qsl(url.query)), json.loads(body) if body else None
            method, given, check_reply = gce_discovery.match(verb, unquote(url.path), query, content)
            call = ".".join(method.split(".")[-2:])
            reply = self.perform(call, given, lambda: self._once(method, call, given))
            check_reply(json.loads(reply))
            return 200, "application/json", reply
        except Refusal as refusal:
            error = {"code": refusal.status, "message": refusal.message}
            if path.startswith("/compute/"):
                error["errors"] = [{"reason": refusal.code, "message": refusal.message}]
            else:
                error["status"] = refusal.code
            return refusal.status, "application/json", json.dumps({"error": error}).encode()

    def _once(self, method, call, given):
        self.catch_up()
        if given.get("project", self.project) != self.project:
            raise Refusal(404, "notFound", f"The resource 'projects/{given['project']}' was not found")
        request = given.get("requestId")
        if request and not uuid.UUID(request).int:
            raise Refusal(400, "invalid", "The zero UUID is not supported.")
        reply = self._by_request.get(request)
        if reply is None:
            prefix = "_crm_" if method.startswith("cloudresourcemanager") else "_"
            reply = getattr(self, prefix + re.sub(r"([A-Z])|\.", r"_\1", call).lower())(given)
            self._by_request |= {request: reply} if request else {}
        encoded = json.dumps(reply).encode()
        self.catch_up()
        return encoded

    def _now(self):
        return datetime.fromtimestamp(self.clock(), UTC).isoformat(timespec="milliseconds")

    def _later(self, call, finish):
        self._unfinished.append((self.clock() + self.takes.get(call, 0), finish))

    def _operate(self, call, given, effect):
        """The effect comes when the operation is done, and may return an error's code and message."""
        name = f"operation-{next(self._numbers)}"
        operation = {
            "name": name,
            "status": "RUNNING",
            "zone": f"{_ROOT}/{self.project}/zones/{given['zone']}",
        }

        def finish():
            operation["status"] = "DONE"
            if error := effect():
                operation["error"] = {"errors": [{"code": error[0], "message": error[1]}]}
                operation["httpErrorStatusCode"] = 503

        self._later(call, finish)
        self._operations[name] = operation
        return operation

    def _take_room(self, zone):
        if zone in self.no_capacity or self.room == 0:
            return False
        self.room = None if self.room is None else self.room - 1
        return True

    def _page(self, items, given, size):
        items = [item for item in items if self.clock() >= self._born.get(item["name"], 0) + self.lag]
        start = int(given.get("pageToken", 0))
        end = start + min(self.page_size, size)
        return items[start:end], {"nextPageToken": str(end)} if end < len(items) else {}

    def _vm(self, given):
        vm = self.vms.get(given["instance"])
        if not vm or not vm["zone"].endswith(given["zone"]):
            raise Refusal(404, "notFound", f"The resource '{given['instance']}' was not found")
        return vm

    def _instances_insert(self, given):
        template = given.get("sourceInstanceTemplate")
        body = (self.templates[template.rpartition("/")[2]] if template else {}) | given["body"]
        name, zone, scheduling = body["name"], given["zone"], body.get("scheduling", {})
        check_names(name, body.get("labels", {}))
        cards = [card["acceleratorType"] for card in body.get("guestAccelerators", ())]
        for url in () if template else (body["machineType"], *cards):
            if f"zones/{zone}/" not in url or (zone, url.rpartition("/")[2]) in self.not_offered:
                raise Refusal(400, "invalid", f"Invalid value: '{url}' does not exist in zone '{zone}'.")
        if cards and scheduling.get("onHostMaintenance") != "TERMINATE" and not scheduling.get("preemptible"):
            raise Refusal(
                400, "badRequest", "Instances with guest accelerators do not support live migration."
            )
        if not body.get("disks") or not body.get("networkInterfaces"):
            raise Refusal(400, "invalid", "A boot disk and a network interface must be specified.")
        if name in self.vms:
            raise Refusal(409, "alreadyExists", f"The resource '{name}' already exists")
        vm = self.add_vm(
            name,
            zone,
            body.get("labels", {}),
            **{k: v for k, v in body.items() if k not in ("name", "labels")},
        )
        vm["status"], self._born[name], fits = "PROVISIONING", self.clock(), self._take_room(zone)

        def finish():
            if not fits:
                self.vms.pop(name, None)
                return _exhausted(zone)
            vm["status"] = "RUNNING"

        return self._operate("instances.insert", given, finish)

    def _matching(self, given):
        """Understands `labels.KEY = VALUE` joined by AND, and `status = VALUE` joined by OR."""
        terms = re.findall(r'([\w.-]+) = "?([\w-]+)', given.get("filter", ""))
        labels = {key.removeprefix("labels."): value for key, value in terms if key != "status"}
        states = {value for key, value in terms if key == "status"}
        return [
            vm
            for vm in self.vms.values()
            if labels.items() <= vm["labels"].items() and (not states or vm["status"] in states)
        ]

    def _instances_list(self, given):
        in_zone = [vm for vm in self._matching(given) if vm["zone"].endswith(given["zone"])]
        items, more = self._page(in_zone, given, int(given.get("maxResults", 500)))
        return ({"items": items} if items else {}) | more

    def _instances_aggregated_list(self, given):
        items, more = self._page(self._matching(given), given, int(given.get("maxResults", 500)))
        scopes = {f"zones/{self.region}-f": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
        for vm in items:
            scopes.setdefault("zones/" + vm["zone"].rpartition("/")[2], {}).setdefault(
                "instances", []
            ).append(vm)
        scopes |= {f"zones/{zone}": {"warning": {"code": "UNREACHABLE"}} for zone in self.unreachable}
        return {"items": scopes} | more

    def _instances_get(self, given):
        return self._vm(given)

    def _instances_set_labels(self, given):
        vm, body = self._vm(given), given["body"]
        check_names(vm["name"], body["labels"])
        if body["labelFingerprint"] != vm["labelFingerprint"]:
            raise Refusal(
                412, "conditionNotMet", "Labels fingerprint either invalid or resource labels have changed"
            )
        self.relabel(vm["name"], body["labels"])
        return self._operate("instances.setLabels", given, lambda: None)

    def _instances_delete(self, given):
        (vm := self._vm(given))["status"] = "STOPPING"
        return self._operate("instances.delete", given, lambda: self.vms.pop(vm["name"], None) and None)

    def _instances_stop(self, given):
        (vm := self._vm(given))["status"] = "STOPPING"
        return self._operate("instances.stop", given, lambda: vm.update(status="TERMINATED"))

    def _instances_start(self, given):
        vm, zone = self._vm(given), given["zone"]
        if vm["status"] == "STOPPING":
            raise Refusal(400, "resourceNotReady", f"The resource '{vm['name']}' is not ready")
        started = {"status": "RUNNING", "lastStartTimestamp": self._now()}
        return self._operate(
            "instances.start",
            given,
            lambda: vm.update(started) if self._take_room(zone) else _exhausted(zone),
        )

    def _zone_operations_get(self, given):
        return self._operations[given["operation"]]

    _global_operations_get = _zone_operations_get

    def _machine_types_get(self, given):
        name = given["machineType"]
        shape = re.fullmatch(r"\w+-(standard|highmem|ultragpu)-(\d+)g?", name)
        if not shape or (given["zone"], name) in self.not_offered:
            raise Refusal(404, "notFound", f"The resource 'machineTypes/{name}' was not found")
        machine = {"name": name, "guestCpus": int(shape[2]), "memoryMb": int(shape[2]) * 4096}
        if cards := _BUILT_IN.get(name):
            machine["accelerators"] = [{"guestAcceleratorType": cards[0], "guestAcceleratorCount": cards[1]}]
        return machine

    def _accelerator_types_get(self, given):
        name = given["acceleratorType"]
        if not name.startswith("nvidia-") or (given["zone"], name) in self.not_offered:
            raise Refusal(404, "notFound", f"The resource 'acceleratorTypes/{name}' was not found")
        return {"name": name}

    def _instance_templates_get(self, given):
        if given["instanceTemplate"] not in self.templates:
            raise Refusal(404, "notFound", "The template was not found")
        return {"properties": self.templates[given["instanceTemplate"]]}

    def _subnetworks_list(self, given):
        return {
            "items": [{"selfLink": f"{_ROOT}/{self.project}/regions/{given['region']}/subnetworks/default"}]
        }

    def _projects_get(self, _):
        return {"name": self.project, "commonInstanceMetadata": self.project_metadata}

    def _projects_set_common_instance_metadata(self, given):
        self.project_metadata = given["body"]
        return self._operations.setdefault("operation-keys", {"name": "operation-keys", "status": "DONE"})

    def _crm_projects_get(self, given):
        if given["projectId"] != self.project:
            raise Refusal(403, "PERMISSION_DENIED", "The caller does not have permission")
        return {"projectId": self.project, "lifecycleState": "ACTIVE"}

    def _crm_projects_get_iam_policy(self, _):
        return self.policy

    def _crm_projects_set_iam_policy(self, given):
        self.policy = given["body"]["policy"]
        return self.policy

    def _service_accounts_get(self, given):
        if (email := given["name"].rpartition("/")[2]) not in self.accounts:
            raise Refusal(404, "NOT_FOUND", "Unknown service account")
        return self.accounts[email]

    def _service_accounts_get_iam_policy(self, given):
        email = self._service_accounts_get({"name": given["resource"]})["email"]
        return self.account_policies.get(email, {"etag": "ACAB"})

    def _service_accounts_set_iam_policy(self, given):
        email = self._service_accounts_get({"name": given["resource"]})["email"]
        self.account_policies[email] = given["body"]["policy"]
        return self.account_policies[email]

    def _service_accounts_create(self, given):
        email = f"{given['body']['accountId']}@{self.project}.iam.gserviceaccount.com"
        return self.accounts.setdefault(email, {"email": email, "projectId": self.project})


def _exhausted(zone):
    return "ZONE_RESOURCE_POOL_EXHAUSTED", f"The zone '{zone}' does not have enough resources available."


def check_names(name, labels):
    if len(name) > 63 or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        raise Refusal(400, "invalid", f"Invalid value for field 'resource.name': '{name}'.")
    for key, value in labels.items():
        if len(labels) > 64 or not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}"):
            raise Refusal(400, "invalid", f"Invalid value for field 'resource.labels': '{key}={value}'.")
