"""`cloud: ssh`: machines that the team owns, claimed and released but never powered off.

A claim is a file on the machine itself, so that every head and every teammate sees the same, and two clusters
that list one machine never both take it.
"""

import contextlib
import json
import re
import secrets
import shlex
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rayfleet.protocol.catalog import CardOffer
from rayfleet.specs.fields import FieldPath, InvalidFields, Texts
from rayfleet_provider import tags as tag
from rayfleet_provider.cloud import CLUSTER_TAG, Cloud, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.machines import MachineConfig
from rayfleet_provider.errors import CloudError, InstanceNotFound, NoCapacity, Unreachable
from rayfleet_provider.node.shell import ACCESS, ON_HEAD, execute, ssh_access
from rayfleet_provider.notices import warn

_FORMAT = 1
_RESCAN_SECONDS = 30
_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_REPLY = "rayfleet-reply"  # a login script may print before it
_CLAIM = '"$HOME/.rayfleet/claims/$(uname -n).json"'  # by name, as machines may share a home
_MEASURE = (
    "getconf _NPROCESSORS_ONLN; awk '/^MemTotal/ {print int($2 / 1024)}' /proc/meminfo; "
    "nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits 2>/dev/null || true"
)


class SshConfig(MachineConfig):
    hosts: Texts = []


def _hosts(provider: Config, node_config: Config, *, head: bool) -> list[str]:
    """A type that lists none takes `head_ip` or `worker_ips`, the keys of Ray's own provider."""
    shared = [provider["head_ip"]] if head and "head_ip" in provider else []
    return SshConfig.parse(node_config).hosts or (shared if head else list(provider.get("worker_ips", [])))


class SshCloud(Cloud):
    rented = False

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._lock = threading.Lock()  # guards the fields below; never held during a call
        self._claims: dict[str, tuple[float, Config | None]] = {}  # by host: when it was last seen, and what
        self._scanned_at: float | None = None

    @classmethod
    def check(cls, cluster: Config) -> None:
        problems: list[tuple[FieldPath, str]] = []
        if "ssh_user" not in cluster.get("auth", {}):
            problems.append((("auth", "ssh_user"), "is required; add the user who logs in to the machines"))
        owners: dict[str, str] = {}
        for name, entry in cluster["available_node_types"].items():
            at = ("available_node_types", name, "node_config")
            SshConfig.parse(entry["node_config"], at)
            hosts = _hosts(cluster["provider"], entry["node_config"], head=name == cluster["head_node_type"])
            if not hosts:
                problems.append(((*at, "hosts"), "is required; list this type's machines, like [10.0.0.5]"))
            for host in hosts:
                if not _HOST.fullmatch(host):
                    advice = "a user goes in auth.ssh_user, and a port in ~/.ssh/config"
                    problems.append(
                        ((*at, "hosts"), f"{host[:80]!r} is not a name or IPv4 address; {advice}")
                    )
                elif owners.setdefault(host, name) != name:
                    problems.append(((*at, "hosts"), f"{host} is also in {owners[host]!r}; list it once"))
        if problems:
            raise InvalidFields(problems)

    @classmethod
    def outline(cls, cluster: Config) -> None:
        cluster["provider"][ACCESS]["hosts"] = [
            host
            for name, entry in cluster["available_node_types"].items()
            for host in _hosts(
                cluster["provider"], entry["node_config"], head=name == cluster["head_node_type"]
            )
        ]

    def describe_type(self, cluster: Config, name: str) -> Offering:
        node_config = cluster["available_node_types"][name]["node_config"]
        hosts = _hosts(self.provider, node_config, head=name == cluster["head_node_type"])
        return self.describe({**node_config, "hosts": hosts})

    def describe(self, node_config: Config) -> Offering:
        """What the file leaves out is measured. A type offers what the least of its machines has."""
        config = SshConfig.parse(node_config)
        cards_given = config.gpus is not None or bool(config.simulated_gpus)
        measured = []
        if config.cpus is None or config.memory is None or not cards_given:
            with ThreadPoolExecutor(32) as pool:
                measured = [found for found in pool.map(self._measure, config.hosts) if found]
        least = min(measured, key=_card_memory, default=Offering())
        return Offering(
            cpus=min((each.cpus or 1 for each in measured), default=1)
            if config.cpus is None
            else config.cpus,
            memory_mib=config.memory or min((each.memory_mib or 0 for each in measured), default=None),
            cards=config.cards() if cards_given else least.cards,
            simulated=bool(config.simulated_gpus),
        )

    def _measure(self, host: str) -> Offering | None:
        try:
            cpus, memory, *lines = self._run("describe", host, _MEASURE).splitlines()
            offering = Offering(cpus=int(cpus), memory_mib=int(memory))
        except (CloudError, ValueError) as error:  # no reason to keep the rest from going up, or down
            warn(f"Could not measure {host} ({error})")
            return None
        cards = [line.rpartition(", ") for line in lines if ", " in line]
        offers = (CardOffer(model, int(size) if size.isdigit() else None) for model, _, size in cards)
        return replace(offering, cards=tuple(offers))

    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        hosts = _hosts(self.provider, node_config, head=tags.get(tag.KIND) == tag.HEAD)
        ours = self._ours()
        taken = [_instance(claim, self.provider) for claim in ours if claim["key"] == key]
        in_use, causes = {claim["host"] for claim in ours}, []
        for host in hosts:
            if len(taken) < count and host not in in_use:
                try:
                    taken.append(self._claim(host, tags, key))
                except CloudError as error:
                    causes.append(str(error))
        if not taken:
            self.errors[NoCapacity.kind] += 1
            raise NoCapacity("; ".join(causes[:3]) or f"all {len(hosts)} machines of the type are in use")
        return taken

    def _claim(self, host: str, tags: Tags, key: str) -> Instance:
        node_id = f"{host[:50]}-{secrets.token_hex(3)}"
        wanted = {
            "format": _FORMAT,
            "id": node_id,
            "host": host,
            "key": key,
            "at": time.time(),
            "tags": dict(tags),
        }
        draft = f"{_CLAIM}.{node_id}"
        script = (
            'umask 077; mkdir -p "$HOME/.rayfleet/claims" && '
            f"printf %s {shlex.quote(json.dumps(wanted))} >{draft}"
            f" && {{ ln {draft} {_CLAIM} 2>/dev/null; rm {draft}; cat {_CLAIM}; }}"
        )
        claim = self._note(host, self._run("launch", host, script), time.time())
        if claim is None or claim["id"] != node_id:
            holder = claim["tags"].get(CLUSTER_TAG) if claim else None
            raise NoCapacity(f"{host} is in use by cluster {holder!r}")
        return _instance(claim, self.provider)

    def instances(self) -> list[Instance]:
        return [_instance(claim, self.provider) for claim in self._ours()]

    def _ours(self) -> list[Config]:
        """Only the first scan is waited for: one dead machine would delay every later listing."""
        if self._scanned_at is None:
            self._scan()
        elif time.time() - self._scanned_at > _RESCAN_SECONDS:
            self._scanned_at = time.time()
            threading.Thread(target=self._scan, daemon=True).start()
        with self._lock:
            claims = [(host, claim) for host, (_, claim) in self._claims.items() if claim]
        return [
            claim
            for host, claim in claims
            if claim["tags"].get(CLUSTER_TAG) == self.cluster_name and claim["host"] == host
        ]

    def _scan(self) -> None:
        def look(host: str) -> None:
            began = time.time()
            try:
                self._note(host, self._run("list", host, f"[ ! -e {_CLAIM} ] || cat {_CLAIM}"), began)
            except CloudError as error:  # it stays as it was last seen
                warn(f"Could not look at {host} ({error})")

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(look, self.provider[ACCESS]["hosts"]))
        self._scanned_at = time.time()

    def _note(self, host: str, text: str, seen_at: float) -> Config | None:
        try:
            claim: Config | None = json.loads(text) if text else None
        except json.JSONDecodeError:
            raise CloudError(f"{host} has a damaged claim; remove it from ~/.rayfleet/claims there") from None
        if claim and claim["format"] != _FORMAT:
            raise CloudError(f"{host} is in use by a newer rayfleet")
        with self._lock:
            if host not in self._claims or self._claims[host][0] <= seen_at:
                self._claims[host] = (seen_at, claim)
        return claim

    def tag(self, instance_id: str, tags: Tags) -> None:
        claim = self._find(instance_id)
        if claim is None:
            raise InstanceNotFound(f"{instance_id} is no longer claimed")
        text = json.dumps({**claim, "tags": {**claim["tags"], **tags}})
        write = f"printf %s {shlex.quote(text)} >{_CLAIM}.new && mv {_CLAIM}.new {_CLAIM}"
        self._run("tag", claim["host"], f"umask 077; {_still(instance_id)} && {write}")
        self._note(claim["host"], text, time.time())

    def terminate(self, instance_ids: Sequence[str]) -> None:
        claims = [claim for instance_id in instance_ids if (claim := self._find(instance_id))]
        with ThreadPoolExecutor(32) as pool:
            releases = [pool.submit(self._release, claim) for claim in claims]
        for release in releases:
            release.result()

    def _release(self, claim: Config) -> None:
        host, shell = claim["host"], self.shell(_instance(claim, self.provider))
        steps = ["true"]
        if shell.container:
            steps.append(f"{shell.engine} rm -f {shlex.quote(shell.container)} >/dev/null 2>&1")
        if shell.is_head:
            steps.append("rm -f ~/ray_bootstrap_key.pem ~/ray_bootstrap_config.yaml")
        try:
            # Ray's container may be stopped already; nothing else excuses a failure.
            with contextlib.suppress(*([CloudError] if shell.container else [])):
                shell.end()
            self._run("terminate", host, f"! {_still(claim['id'])} || {{ {'; '.join(steps)}; rm {_CLAIM}; }}")
        except Unreachable as error:
            # Should it come back while the cluster is up, its claim is listed again and released then.
            warn(f"{host} could not be reached, so it keeps its claim and its processes: {error}")
        self._note(host, "", time.time())

    def _find(self, instance_id: str) -> Config | None:
        return next((claim for claim in self._ours() if claim["id"] == instance_id), None)

    def _run(self, operation: str, host: str, script: str) -> str:
        self.calls[operation] += 1
        access = ssh_access(self.provider, _outside_address(self.provider, host))
        command = [
            *access.command("-o", "ConnectTimeout=10"),
            shlex.join(["sh", "-c", f"echo {_REPLY}; {script}"]),
        ]
        try:
            return execute(command, host, timeout=90).rpartition(_REPLY)[2].strip()
        except CloudError as error:
            self.errors[error.kind] += 1
            raise


def _still(instance_id: str) -> str:
    """Shell that succeeds if the machine's claim is still this one."""
    return f"grep -qF {shlex.quote(json.dumps(instance_id))} {_CLAIM} 2>/dev/null"


def _card_memory(offering: Offering) -> int:
    return sum(card.memory_mib or 0 for card in offering.cards)


def _outside_address(provider: Config, host: str) -> str:
    outside = host == provider.get("head_ip") and not provider.get(ON_HEAD)
    return str(provider.get("external_head_ip", host) if outside else host)


def _instance(claim: Config, provider: Config) -> Instance:
    host = claim["host"]
    public = _outside_address(provider, host)
    return Instance(
        claim["id"], State.RUNNING, claim["tags"], host, public, None, claim["at"], can_stop=False
    )
