import copy
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.autoscaler._private.util import prepare_config, validate_config

from rayfleet.errors import InvalidInput, NotFound
from rayfleet.formats import connection
from rayfleet.protocol.catalog import CardOffer, read_catalog
from rayfleet_provider import FleetProvider, setup
from rayfleet_provider.setup import lifecycle, prepare, shipping
from rayfleet_provider.setup.head import START_COMMAND
from rigs.cluster import example

CONFIGS = Path(__file__).parents[2] / "cluster_configs"
EXAMPLE = example()
GONE = object()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))


def changed(path, value, cluster=EXAMPLE):
    cluster = section = copy.deepcopy(cluster)
    *parents, last = (
        path.replace("types.", "available_node_types.").split(".") if isinstance(path, str) else path
    )
    for key in parents:
        section = section.setdefault(key, {})
    section.pop(last) if value is GONE else section.update({last: value})
    return cluster


def prepared(cluster):
    """The steps of `ray up`."""
    cluster = FleetProvider.fillout_available_node_types_resources(prepare_config(cluster))
    validate_config(cluster)
    return FleetProvider.bootstrap_config(cluster)


def ssh_cluster(**fields):
    machine = {"cpus": 4, "memory": "16GiB", "gpus": []}  # all given, so that nothing is measured
    types = {
        "head": {"node_config": {**machine, "hosts": ["a.invalid"]}},
        "gpu": {"node_config": {**machine, "hosts": ["b.invalid"]}, "worker_setup_commands": ["own"]},
    }
    return changed("provider.cloud", "ssh", example(types=types, auth={"ssh_user": "me"}, **fields))


def test_init_writes_the_example_in_cluster_configs():
    assert setup.example() == (CONFIGS / "local.yaml").read_text()


@pytest.mark.parametrize("name", ["local", "ssh"])
def test_the_examples_are_valid(name):
    assert lifecycle.check(CONFIGS / f"{name}.yaml")["provider"]["cloud"] == name


def test_the_example_gets_a_catalog_and_resources_from_its_node_configs():
    cluster = prepared(EXAMPLE)

    big = read_catalog(cluster)["big"]
    assert (big.cpus, big.memory_mib, big.price, big.max_workers, big.simulated) == (8, 32768, 2.0, 1, True)
    assert big.cards == (CardOffer("simulated", 24576),) * 2
    assert read_catalog(cluster)["head"].price is None
    resources = {name: entry["resources"] for name, entry in cluster["available_node_types"].items()}
    assert {"CPU": 8, "GPU": 2, "rayfleet-big": 1}.items() <= resources["big"].items()
    assert resources["head"].keys() == {"CPU", "GPU", "memory"} and resources["head"]["GPU"] == 0


def test_the_scheduler_is_started_after_a_users_own_start_commands_on_their_port():
    own = ["ray stop", "ray start --head --port 7000 --autoscaling-config=~/ray_bootstrap_config.yaml"]
    cluster = prepared(ssh_cluster(head_start_ray_commands=own))

    assert cluster["head_start_ray_commands"] == [*own, START_COMMAND]
    assert cluster["provider"]["access"]["ports"]["ray"] == 7000


def test_rayfleet_is_installed_last_and_once_on_every_type_even_after_the_head_merges_the_lists_again():
    cluster = prepare_config(prepared(ssh_cluster(setup_commands=["all"], head_setup_commands=["head"])))

    install = "bash ~/rayfleet_dist/install.sh"
    assert cluster["head_setup_commands"] == ["all", "head", f"{install} head"]
    assert cluster["worker_setup_commands"] == ["all", install]
    assert cluster["available_node_types"]["gpu"]["worker_setup_commands"] == ["own", install]


def test_the_shipped_wheel_holds_all_three_packages_and_does_not_change_by_itself(tmp_path):
    provider = {"cloud": "aws", "fleet": {"storage": "gs://bucket"}}
    shipping.pack(provider, "demo")
    [wheel] = tmp_path.glob("clusters/demo/dist/*.whl")

    names = zipfile.ZipFile(wheel).namelist()
    assert {
        "rayfleet/specs/units.py",
        "rayfleet_provider/setup/install.sh",
        "rayfleet_actors/__init__.py",
    } <= {*names}
    assert not [name for name in names if name.endswith(".pyc")]
    assert {entry.date_time for entry in zipfile.ZipFile(wheel).infolist()} == {(1980, 1, 1, 0, 0, 0)}
    assert ".whl[aws]\nray[default]==2." in wheel.with_name("requirements.txt").read_text()
    assert wheel.with_name("head.txt").read_text().endswith(".whl[gcp]\n")


def test_a_fleet_of_this_machine_offers_its_real_cards():
    cards = [CardOffer("NVIDIA T4", 15360), CardOffer("NVIDIA A10G", 23028)]
    head = read_catalog(prepared(lifecycle.check(lifecycle.this_machine(cards))))["head"]

    assert list(head.cards) == cards and not head.simulated
    assert read_catalog(prepared(lifecycle.check(lifecycle.this_machine([]))))["head"].cards == ()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("setup_commands", GONE, "setup_commands: is required; add `setup_commands: []`"),
        ("setup_commands", None, "setup_commands: is empty, but should be a list"),
        ("setup_commands", [{"echo a": "b"}], "put an item that holds ': ' in quotes"),
        ("max_worker", 3, "max_worker: unknown field; did you mean 'max_workers'?"),
        ("max_workers", -1, "max_workers: should be a whole number"),
        ("linger", "5s", "linger: unknown field; move it under provider.fleet"),
        ("provider.prices", {}, "provider.prices: unknown field; move it under provider.fleet"),
        ("cluster_name", "../up", "cluster_name: should be up to 63 letters"),
        ("auth_mode", "disabled", "auth_mode: should be token"),
        ("provider.type", "aws", "rayfleet init --from"),
        ("provider.cloud", "locl", "provider.cloud: should name a cloud; did you mean 'local'?"),
        ("provider.shortage_memory", "soon", "provider.shortage_memory: 'soon' is not a duration"),
        ("provider.power_off_command", "halt", "never powered off"),
        ("provider.fleet.prices", {"smal": 1}, "prices.smal: is not a node type; did you mean 'small'?"),
        ("provider.fleet.linger", "ten", "provider.fleet.linger: 'ten' is not a duration"),
        ("head_node_type", "haed", "did you mean 'head'?"),
        ("types.a b", {"node_config": {}}, "a b: the name should be"),
        ("types.small.min_workers", 3, "min_workers: is more than its max_workers of 2"),
        ("types.small.resources", {"CPU": 0.5}, "resources.CPU: should be a whole number"),
        ("types.small.node_config.simulated_gpus", [16], "simulated_gpus[0].memory: 16 has no unit"),
        ("types.small.node_config.cpu", 2, "node_config.cpu: unknown field; did you mean 'cpus'?"),
        ("types.small.node_config.gpus", ["16GiB"], "only the head can have this machine's real cards"),
        ("docker", {"image": "x", "container_name": "y"}, "docker: the local cloud runs Ray outside"),
        ("docker", {"image": "x"}, "docker: needs both an image and a container_name"),
        ("file_mounts", {"/etc/app": "./app"}, "would overwrite that path on this machine"),
    ],
)
def test_a_bad_file_is_refused_with_the_field_and_the_fix(path, value, message):
    with pytest.raises(InvalidInput) as refusal:
        prepare.check(changed(path, value))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("auth", {}, "auth.ssh_user: is required"),
        ("types.gpu.node_config.hosts", [], "hosts: is required"),
        ("types.gpu.node_config.hosts", ["a.invalid"], "a.invalid is also in 'head'"),
        ("types.gpu.node_config.hosts", ["me@b.invalid:22"], "a user goes in auth.ssh_user"),
    ],
)
def test_a_bad_list_of_machines_is_refused(path, value, message):
    with pytest.raises(InvalidInput, match=message):
        prepare.check(changed(path, value, ssh_cluster()))


def test_under_stock_ray_a_bad_file_ends_the_command_rather_than_giving_a_warning(capsys):
    with pytest.raises(SystemExit) as ending:
        prepared(changed("provider.fleet.linger", "ten"))

    assert ending.value.code == 2
    assert capsys.readouterr().err.startswith("Error: provider.fleet.linger: ")


def test_a_missing_file_mount_is_refused_before_a_head_is_launched(capsys):
    cluster = prepared(changed("file_mounts", {"~/data": "/no/such/folder"}))
    provider = FleetProvider(cluster["provider"], "demo")

    with pytest.raises(SystemExit):
        provider.create_node({}, {"ray-node-type": "head"}, 1)

    assert "file_mounts.~/data: /no/such/folder does not exist" in capsys.readouterr().err
    assert provider.non_terminated_nodes({}) == []


def places(section, at=()):
    for key, value in section.items():
        yield (*at, key)
        if isinstance(value, dict):
            yield from places(value, (*at, key))


ODD_VALUES = [GONE, None, True, -1, 1.5, float("nan"), "", "x", [], [None], [[]], {}, {1: 2}, {"x": []}]


@settings(max_examples=150)
@given(st.sampled_from(list(places(EXAMPLE))), st.sampled_from(ODD_VALUES))
def test_any_field_with_any_value_is_accepted_or_refused_but_never_crashes(path, value):
    try:
        cluster = changed(path, value)
        prepare.check(cluster)
    except InvalidInput as refusal:
        assert ": " in str(refusal)
    else:
        assert read_catalog(prepare.fill_out(prepare_config(cluster)))


def test_a_cluster_is_found_by_its_file_or_as_the_last_brought_up_and_only_by_its_owner(tmp_path):
    access = connection.SshAccess("head.invalid", "me", "/key")
    demo = connection.Connection("demo", "ssh", 1, 2, 3, "secret", access)
    other = connection.Connection("other", "local", 4, 5, 6, "secret")
    demo.save()
    other.save()
    connection.cluster_file("other").touch()

    assert connection.by_file(CONFIGS / "local.yaml") == demo and demo.url is None
    assert connection.last().url == "http://127.0.0.1:4"
    assert (tmp_path / "clusters/demo/connection.json").stat().st_mode & 0o077 == 0
    assert "secret" not in repr(demo)

    connection.forget("other")
    assert connection.last() == demo
    (tmp_path / "clusters/demo/connection.json").write_text("{")
    with pytest.raises(NotFound, match="damaged"):
        connection.last()
