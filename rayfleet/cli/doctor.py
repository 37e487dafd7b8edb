"""`rayfleet doctor`: what stands in the way of a working fleet, and how to mend it."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from rayfleet.cli.options import DURATION, cluster_option, json_option
from rayfleet.cli.output import clean, print_json, say, styled
from rayfleet.client.platforms import launcher_problem
from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.specs.units import counted
from rayfleet_actors.protocol.checks import finding

_Check = dict[str, Any]
_Config = dict[str, Any]

_HERE = "here"
_COLORS = {"ok": "green", "skip": None, "warn": "yellow", "fail": "red"}
_SSH_TIMEOUT = 40
_CLOUD_FIXES = {
    "aws": "check the region, the network and your log-in (`aws sts get-caller-identity`)",
    "gcp": "check project_id, the network and your log-in (`gcloud auth application-default login`)",
}


@click.command()
@click.argument("file", required=False)
@cluster_option
@click.option(
    "--timeout", type=DURATION, default="10s", help="How long to wait for the cluster. Default: 10s."
)
@json_option
@click.pass_context
def doctor(
    context: click.Context, file: str | None, cluster: str | None, timeout: float, as_json: bool
) -> None:
    """Check a cluster file, credentials, this machine and the nodes.

    Each failure comes with its fix. Nothing is created or changed. Exits 1 if a check fails.
    """
    if file and cluster:
        raise InvalidInput("Give FILE or --cluster, not both.")
    target = file or cluster or os.environ.get("RAYFLEET_CLUSTER", "").strip()
    checks: list[_Check] = []
    last_place = None
    for where, check in _examine(target, timeout):
        if not as_json:
            _show(check, None if where == last_place else where)
        last_place = where
        checks.append({"where": where, **check})
    statuses = Counter(check["status"] for check in checks)
    failures = statuses["fail"]
    if as_json:
        print_json({"ok": not failures, "checks": checks})
    else:
        say(f"\n{counted(failures, 'failure')}, {counted(statuses['warn'], 'warning')}.")
    context.exit(1 if failures else 0)


def _show(check: _Check, heading: str | None) -> None:
    if heading:
        click.echo(styled(heading, bold=True))
    status = styled(check["status"].ljust(4), _COLORS.get(check["status"]))
    click.echo(f"  {status}  {clean(check['check']):14}  {clean(check['detail'])}")
    if check.get("fix"):
        click.echo(f"{'fix:':>22}  {clean(check['fix'])}")


def _examine(target: str, timeout: float) -> Iterator[tuple[str, _Check]]:
    """Run every check, and yield each finding with the place that it is about."""
    from rayfleet.formats import connection

    if not target:
        with suppress(NotFound):
            target = connection.last().name
    config = None
    file = _file_of(target)
    problem = launcher_problem()
    if file and problem:
        yield _HERE, finding("cluster file", "skip", f"not checked, as {problem}")
    elif file:
        config, checks = _cluster_file(file)
        yield from ((_HERE, check) for check in checks)
    else:
        yield _HERE, finding("cluster file", "skip", "none is known; name one to have it checked")
    if config:
        yield from ((_HERE, check) for check in _kinds(config))
        yield from ((_HERE, check) for check in _access(config))
        yield from ((_HERE, check) for check in _storage(config))
    yield from ((_HERE, check) for check in _this_machine(config, runs_actions="://" not in target))
    if config:
        yield from _nodes(str(config["cluster_name"]), timeout)
    elif file and problem:
        yield from _nodes(connection.name_in_file(file), timeout)
    elif "://" in target:
        yield from _nodes(target, timeout)


def _file_of(target: str) -> str | None:
    from rayfleet.formats import connection

    if not target or "://" in target:
        return None
    if not os.path.isfile(target):
        with suppress(InvalidInput):
            if (kept := connection.cluster_file(target)).exists():
                return str(kept)
    return target


def _cluster_file(file: str) -> tuple[_Config | None, list[_Check]]:
    from rayfleet_provider.setup import lifecycle

    try:
        config = lifecycle.check(file)
    except FleetError as error:
        return None, [_mistake(line) for line in str(error).splitlines()]
    missing = [
        finding(
            "cluster file", "fail", f"file_mounts: {source} does not exist", "create it, or remove it there"
        )
        for source in config.get("file_mounts", {}).values()
        if not os.path.exists(os.path.expanduser(source))
    ]
    summary = (
        f"cloud {config['provider']['cloud']}, {counted(len(config['available_node_types']), 'node type')}"
    )
    return config, missing or [finding("cluster file", "ok", f"{file}: {summary}")]


def _mistake(line: str) -> _Check:
    """Make a finding of one line of an error, whose fix follows its last semicolon."""
    cause, _, rest = line.rpartition("; ")
    if cause:
        return finding("cluster file", "fail", cause, rest)
    return finding("cluster file", "fail", rest, "mend this, and run doctor again")


def _kinds(config: _Config) -> Iterator[_Check]:
    """Warn of each of the file's kinds that would be refused as it is written."""
    from rayfleet.specs.container_rules import check_for_nodes
    from rayfleet.specs.kinds import resolve_kind

    settings = _settings(config)
    for name in settings.kinds:
        kind = resolve_kind(name, settings.kinds)
        try:
            if kind.image and not kind.pool:  # one without an image may be only a base for others
                check_for_nodes(kind, settings)
        except InvalidInput as error:
            for problem in str(error).splitlines():
                yield finding("kind", "warn", f"{name}: {problem}", "mend this, or its actions are refused")


def _access(config: _Config) -> Iterator[_Check]:
    from shutil import which

    cloud = config["provider"]["cloud"]
    if cloud == "local":
        yield finding("credentials", "skip", "the local cloud needs none")
        return
    problems = [
        finding("ssh", "fail", f"{program} is not installed", f"install {package}")
        for program, package in (("ssh", "OpenSSH's client"), ("rsync", "rsync"))
        if not which(program)
    ]
    if key := config.get("auth", {}).get("ssh_private_key"):
        path = Path(os.path.expanduser(key))
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            problems.append(finding("ssh", "fail", f"cannot read {key}", "correct auth.ssh_private_key"))
        elif path.stat().st_mode & 0o077:
            problems.append(finding("ssh", "fail", f"others may read {key}", f"run `chmod 600 {key}`"))
    yield from problems or [finding("ssh", "ok", "ssh and rsync are installed")]
    if cloud != "ssh":
        yield from _cloud(config)
    elif not problems:
        yield from _hosts(config)


def _storage(config: _Config) -> Iterator[_Check]:
    from rayfleet_provider.setup.storage import examine

    for status, detail in examine(config, may_write=False):
        cause, _, fix = detail.partition("; ")
        if status in ("ok", "skip"):
            yield finding("storage", status, detail)
        else:
            yield finding("storage", status, cause, fix or "correct provider.fleet.storage")


def _cloud(config: _Config) -> Iterator[_Check]:
    from rayfleet_provider.setup.prepare import cloud_of, outline

    name = config["provider"]["cloud"]
    try:
        cloud = cloud_of(outline(config))
        machines = counted(len(cloud.instances()), "machine")
    except FleetError as error:
        yield finding("credentials", "fail", str(error), _CLOUD_FIXES[name])
        return
    yield finding("credentials", "ok", f"{name} accepts them, and lists {machines} of this cluster")
    prices = _settings(config).prices
    for kind in config["available_node_types"]:
        try:
            price = prices.get(kind, cloud.describe_type(config, kind).price)
        except FleetError as error:
            yield finding("node type", "fail", f"{kind}: {error}", "correct its node_config")
            continue
        if price is None:
            yield finding(
                "node type", "warn", f"{kind}: its price is unknown", "add it to provider.fleet.prices"
            )
        else:
            yield finding("node type", "ok", f"{kind}: ${price:.2f} an hour")


def _hosts(config: _Config) -> Iterator[_Check]:
    from concurrent.futures import ThreadPoolExecutor

    from rayfleet.specs.fields import one_or_many
    from rayfleet_provider.node.shell import ACCESS, execute, ssh_access
    from rayfleet_provider.setup.prepare import outline

    provider = outline(config)["provider"]
    head = config["available_node_types"][config["head_node_type"]]["node_config"]
    heads: Any = one_or_many(head.get("hosts") or provider.get("head_ip"))

    def log_in(host: str) -> _Check:
        address = provider.get("external_head_ip", host) if host in heads else host
        try:
            execute([*ssh_access(provider, address).command(), "true"], address, timeout=_SSH_TIMEOUT)
        except FleetError as error:
            if host in heads:
                return finding("credentials", "fail", str(error), "check that it is up, and the auth section")
            return finding("credentials", "warn", str(error), "make sure that the head can log in to it")
        return finding("credentials", "ok", f"{address} accepts the log-in")

    with ThreadPoolExecutor(16) as pool:
        yield from pool.map(log_in, provider[ACCESS]["hosts"])


def _settings(config: _Config | None) -> Any:
    from rayfleet.specs.settings import FleetSettings

    return FleetSettings.of(config) if config else FleetSettings()


def _this_machine(config: _Config | None, *, runs_actions: bool) -> Iterator[_Check]:
    if sys.platform == "linux":
        yield from _as_a_node(config, runs_actions)
    elif config and config["provider"]["cloud"] == "local":
        yield finding("system", "fail", "the local cloud needs Linux", "use the cloud ssh, aws or gcp")
    else:
        yield finding("system", "skip", "only Linux runs actions, so this machine's cards are not checked")


def _as_a_node(config: _Config | None, runs_actions: bool) -> Iterator[_Check]:
    from rayfleet.formats import connection
    from rayfleet.protocol.catalog import NodeType
    from rayfleet_actors.agent.checks import check_node
    from rayfleet_actors.protocol.messages import AgentConfig

    runs_actions = runs_actions and (config is None or config["provider"]["cloud"] == "local")
    kind = NodeType(config["head_node_type"] if config and runs_actions else _HERE, cpus=0, memory_mib=None)
    agent = AgentConfig(_HERE, _HERE, kind, _settings(config), local_cloud=False)
    for check in check_node(agent, connection.cluster_folder(_HERE).parent):
        if check["status"] in ("warn", "fail") and not runs_actions:
            check |= {
                "status": "skip",
                "detail": f"{check['detail']} (this cluster runs elsewhere)",
                "fix": None,
            }
        yield check


def _nodes(target: str, timeout: float) -> Iterator[tuple[str, _Check]]:
    import rayfleet
    from rayfleet.formats import connection

    try:
        if "://" not in target:
            connection.by_name(target)
    except NotFound:
        yield "nodes", finding("cluster", "skip", "it was not brought up from here; name its URL if it is up")
        return
    try:
        with rayfleet.connect(target, timeout=timeout) as fleet:
            nodes = fleet._check_nodes()
    except FleetError as error:
        fix = "run `rayfleet up` again, or check the URL and RAYFLEET_TOKEN"
        yield "nodes", finding("cluster", "fail", str(error), fix)
        return
    yield (
        "nodes",
        finding(
            "cluster", "ok", f"the scheduler answers, for {counted(len(nodes.keys() - {'head'}), 'node')}"
        ),
    )
    for node, checks in nodes.items():
        yield from ((node, check) for check in checks)
