"""The team's own machines behind the Cloud interface."""

import secrets
import shlex
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rayfleet.specs.fields import InvalidFields
from rayfleet_provider import tags as tag
from rayfleet_provider.cloud import Cloud, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.ssh import claims, hosts
from rayfleet_provider.clouds.ssh.claims import Claim, UnreadableClaim
from rayfleet_provider.errors import CloudError, InstanceNotFound, NoCapacity, Unreachable
from rayfleet_provider.node.shell import ACCESS, ON_HEAD, NodeShell, execute, ssh_access
from rayfleet_provider.notices import warn

_RESCAN_SECONDS = 30
_THREADS = 32
_REPLY = "rayfleet-reply"  # a login script may print before it


@dataclass(frozen=True)
class _Sighting:
    """What a machine's claim file last said."""

    at: float
    claim: Claim | None = None  # None if the machine was free, or its claim unreadable
    doubt: str | None = None  # why it cannot be told whether the machine is this cluster's


class SshCloud(Cloud):
    rented = False

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._lock = threading.Lock()  # guards the fields below; never locked during a call
        self._sightings: dict[str, _Sighting] = {}  # by host
        self._scanned_at: float | None = None
        self._in_service: set[str] = set()  # the claims of the first listing, and those taken since
        self._has_listed = False

    @classmethod
    def check(cls, cluster: Config) -> None:
        if problems := list(hosts.problems(cluster)):
            raise InvalidFields(problems)

    @classmethod
    def outline(cls, cluster: Config) -> None:
        names = cluster["available_node_types"]
        cluster["provider"][ACCESS]["hosts"] = [
            host for name in names for host in hosts.of_type(cluster, name)
        ]

    def describe_type(self, cluster: Config, name: str) -> Offering:
        node_config = cluster["available_node_types"][name]["node_config"]
        return self.describe({**node_config, "hosts": hosts.of_type(cluster, name)})

    def describe(self, node_config: Config) -> Offering:
        config = hosts.SshConfig.parse(node_config)
        measured = []
        if config.needs_measuring:
            with ThreadPoolExecutor(_THREADS) as pool:
                measured = [found for found in pool.map(self._measure, config.hosts) if found]
        return hosts.offering(config, measured)

    def _measure(self, host: str) -> Offering | None:
        try:
            return hosts.parse_measures(self._run("describe", host, hosts.MEASURE_SCRIPT))
        except (CloudError, ValueError) as error:  # no reason to keep the rest from going up, or down
            warn(f"Could not measure {host} ({error})")
            return None

    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        candidates = hosts.listed(self.provider, node_config, head=tags.get(tag.KIND) == tag.HEAD)
        ours = self._our_claims()
        in_use = {claim.host for claim in ours}
        taken = [self._instance(claim) for claim in ours if claim.key == key]
        causes = [
            _being_released(claim) for claim in ours if claim.host in candidates and self._is_stale(claim)
        ]
        for host in candidates:
            if len(taken) < count and host not in in_use:
                try:
                    taken.append(self._take(host, tags, key))
                except CloudError as error:
                    causes.append(str(error))
        if not taken:
            self.errors[NoCapacity.kind] += 1
            raise NoCapacity(
                "; ".join(causes[:3]) or f"all {len(candidates)} machines of the type are in use"
            )
        return taken

    def _take(self, host: str, tags: Tags, key: str) -> Instance:
        node_id = f"{host[:50]}-{secrets.token_hex(3)}"
        wanted = Claim(id=node_id, host=host, key=key, at=time.time(), tags=dict(tags))
        with self._lock:
            self._in_service.add(node_id)  # before a scan can see it
        try:
            return self._instance(self._store(wanted))
        except CloudError:
            self._give_up(node_id)  # the claim may have been stored all the same
            raise

    def _store(self, wanted: Claim) -> Claim:
        reply = self._run("launch", wanted.host, claims.take_script(wanted))
        claim = self._note_reply(wanted.host, reply, time.monotonic())
        if claim and claim.id == wanted.id:
            return claim
        owner = claim.cluster if claim else None
        if claim and owner == self.cluster_name and self._is_stale(claim):
            raise NoCapacity(_being_released(claim))
        raise NoCapacity(f"{wanted.host} is in use by cluster {owner!r}")

    def _give_up(self, claim_id: str) -> None:
        with self._lock:
            self._in_service.discard(claim_id)

    def _is_stale(self, claim: Claim) -> bool:
        """Tell whether a worker has been reported gone, so that its actions may be running elsewhere.

        Only the head can know. It lists such a machine as dead, which has it released and never set up.
        """
        is_worker = claim.tags.get(tag.KIND) == tag.WORKER
        with self._lock:
            was_left_out = self._has_listed and claim.id not in self._in_service
        return was_left_out and is_worker and bool(self.provider.get(ON_HEAD))

    def instances(self) -> list[Instance]:
        ours = self._our_claims()
        self._refuse_doubts()
        with self._lock:
            if not self._has_listed:
                self._in_service.update(claim.id for claim in ours)
                self._has_listed = True
        return [self._instance(claim) for claim in ours]

    def _our_claims(self) -> list[Claim]:
        """List this cluster's claims as last seen.

        Only the first scan is waited for, since one dead machine would delay every later listing.
        """
        if self._scanned_at is None:
            self._scan()
        elif time.monotonic() - self._scanned_at > _RESCAN_SECONDS:
            self._scanned_at = time.monotonic()
            threading.Thread(target=self._scan, daemon=True).start()
        with self._lock:
            return [claim for host in self._sightings if (claim := self._our_claim_on(host))]

    def _our_claim_on(self, host: str) -> Claim | None:
        claim = self._sightings[host].claim
        is_ours = claim and claim.cluster == self.cluster_name and claim.host == host
        return claim if is_ours else None

    def _refuse_doubts(self) -> None:
        """Raise if a machine may be this cluster's and cannot be listed, as it would pass for gone."""
        with self._lock:
            doubts = [each.doubt for each in self._sightings.values() if each.doubt]
        if doubts:
            advice = f"If it is not in cluster {self.cluster_name!r}, take it out of the cluster file."
            raise UnreadableClaim(f"{doubts[0]} {advice}")

    def _scan(self) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._look_at, self.provider[ACCESS]["hosts"]))
        self._scanned_at = time.monotonic()

    def _look_at(self, host: str) -> None:
        began = time.monotonic()
        try:
            self._note_reply(host, self._run("list", host, claims.READ_SCRIPT), began)
        except CloudError as error:  # it stays as it was last seen
            warn(f"Could not look at {host} ({error})")

    def _note_reply(self, host: str, reply: str, seen_at: float) -> Claim | None:
        try:
            claim = claims.parse(reply, host)
        except UnreadableClaim as error:
            self._note_unreadable(host, error, seen_at)
            raise
        self._note(host, _Sighting(seen_at, claim))
        return claim

    def _note_unreadable(self, host: str, error: UnreadableClaim, seen_at: float) -> None:
        if error.cluster not in (None, self.cluster_name):
            self._note(host, _Sighting(seen_at))  # another cluster's trouble must not stop this one
            return
        with self._lock:
            was_seen = host in self._sightings
            is_listed = was_seen and self._our_claim_on(host) is not None
        may_be_ours = error.cluster == self.cluster_name or not was_seen
        if may_be_ours and not is_listed:
            self._note(host, _Sighting(seen_at, doubt=str(error)))

    def _note(self, host: str, sighting: _Sighting) -> None:
        with self._lock:
            if host not in self._sightings or self._sightings[host].at <= sighting.at:
                self._sightings[host] = sighting

    def tag(self, instance_id: str, tags: Tags) -> None:
        claim = self._find(instance_id)
        if claim is None:
            raise InstanceNotFound(f"{instance_id} is no longer claimed")
        tagged = claim.model_copy(update={"tags": {**claim.tags, **tags}})
        self._run("tag", claim.host, claims.update_script(tagged))
        self._note(claim.host, _Sighting(time.monotonic(), tagged))

    def terminate(self, instance_ids: Sequence[str]) -> None:
        self._our_claims()  # so that the threads share one first scan
        with ThreadPoolExecutor(_THREADS) as pool:
            endings = [pool.submit(self._give_back, instance_id) for instance_id in instance_ids]
        for ending in endings:
            ending.result()

    def _give_back(self, instance_id: str) -> None:
        claim = self._find(instance_id)
        if claim is None:
            return
        shell = self.shell(self._instance(claim))
        try:
            _end_processes(shell)
            reply = self._run("terminate", claim.host, claims.give_back_script(claim, _cleanup(shell)))
        except Unreachable as error:
            # Should it come back while the cluster is up, its claim is listed again and given back then.
            warn(f"{claim.host} could not be reached, so it keeps its claim and its processes: {error}")
            reply = ""
        finally:
            self._give_up(claim.id)
        self._note_reply(claim.host, reply, time.monotonic())

    def _find(self, instance_id: str) -> Claim | None:
        for claim in self._our_claims():
            if claim.id == instance_id:
                return claim
        self._refuse_doubts()
        return None

    def _instance(self, claim: Claim) -> Instance:
        return Instance(
            id=claim.id,
            state=State.DEAD if self._is_stale(claim) else State.RUNNING,
            tags=claim.tags,
            private_ip=claim.host,
            public_ip=hosts.outside_address(self.provider, claim.host),
            launched_at=claim.at,
            can_stop=False,
        )

    def _run(self, operation: str, host: str, script: str) -> str:
        self.calls[operation] += 1
        access = ssh_access(self.provider, hosts.outside_address(self.provider, host))
        command = [
            *access.command("-o", "ConnectTimeout=10"),
            shlex.join(["sh", "-c", f"echo {_REPLY}; {script}"]),
        ]
        try:
            return execute(command, host, timeout=90).rpartition(_REPLY)[2].strip()
        except CloudError as error:
            self.errors[error.kind] += 1
            raise


def _being_released(claim: Claim) -> str:
    return f"{claim.host} was given up, and is being released"


def _end_processes(shell: NodeShell) -> None:
    try:
        shell.end()
    except CloudError:
        if not shell.container:  # Ray's container may be stopped already; nothing else excuses a failure
            raise


def _cleanup(shell: NodeShell) -> list[str]:
    """List the commands that remove what Ray left on the machine."""
    commands = []
    if shell.container:
        commands.append(f"{shell.engine} rm -f {shlex.quote(shell.container)} >/dev/null 2>&1")
    if shell.is_head:
        commands.append("rm -f ~/ray_bootstrap_key.pem ~/ray_bootstrap_config.yaml")
    return commands
