"""What was accepted once is never judged again by the rules for new input."""

import json
import pickle
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, ConfigDict, Field, PositiveInt, field_validator, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.protocol.catalog import CardOffer, NodeType, NoticeSource
from rayfleet.specs import action, action_types, units
from rayfleet.specs.action import ActionSpec, HealthCheck
from rayfleet.specs.fields import Mib, Seconds, Spec, Text
from rayfleet.specs.kinds import Kind
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.specs.service import ServiceSpec
from rayfleet.specs.settings import FleetSettings

ACTION = {
    "command": ["train", 5],
    "script": ["cd work", "make"],
    "kind": "notebook",
    "tty": True,
    "gpu_memory": "auto",
    "gpu_memory_guess": "1.5GiB",
    "profile": "p",
    "gpus": "all",
    "split": False,
    "gpu_ids": "Index",
    "gpu_limit": "hard",
    "cpus": 2,
    "memory": "300m",
    "gpu_model": "A10G | L4",
    "node": "n",
    "spot": True,
    "pool": "Kubernetes",
    "image": "busybox",
    "pull": "never",
    "ports": 8888,
    "volumes": "data:/data:ro",
    "network": "host",
    "shm_size": "1g",
    "entrypoint": "python -u",
    "user": 1000,
    "ipc": "Host",
    "ulimits": {"memlock": -1, "nofile": {"soft": 1024, "hard": 4096}},
    "devices": ["/dev/fuse", {"source": "/dev/a", "target": "/dev/b"}],
    "runtime": "nvidia",
    "code": "https://example.com/code.tar",
    "requirements": "numpy",
    "python": "3.12",
    "keep_warm": "5m",
    "keep_on_failure": "1h",
    "nodes": 1,
    "ray": {"workers": "0-8", "gpu_memory": "3GiB", "idle_timeout": "2m"},
    "workdir": "/work",
    "env": ["A=1"],
    "env_file": ".env",
    "secrets": "TOKEN",
    "inputs": {"./corpus/": "s3://team/corpus/", "tokens": "action:prep"},
    "outputs": ["out", "*.ckpt"],
    "sync": False,
    "resume_from": "earlier",
    "resumes": True,
    "retries": 3,
    "timeout": "1m5s",
    "stop_grace": 0.5,
    "on_node_loss": "fail",
    "keep_running": True,
    "health_check": {"port": 80, "interval": "2s"},
    "priority": -4,
    "preemptible": True,
    "after": "other",
    "group": "g",
    "id": "a-1",
    "name": "fit",
    "project": "vision",
    "labels": {"a": True},
}
SERVICE = {
    "autoscaling": {"metric": "memory", "target": "2GiB", "window": "1m", "inactivity_ttl": "1h"},
    "port": "8000",
    "readiness": "health",
    "keep_prefix": True,
    "auth": "None",
    "queue_size": 5,
    "queue_timeout": "3s",
    "drain_timeout": 0,
    "annotations": {"a": 1},
}
KUBERNETES = {
    "kubeconfig": "/config",
    "context": "c",
    "namespace": "n",
    "service_account": "s",
    "queue": "q",
    "gpu_sharing": "HAMi",
    "runtime_class": "nvidia",
    "pull_secrets": "registry",
}
KIND = {"description": "d", "generated_secrets": "KEY", "requires": "env.MODEL"}
KIND |= {name: SERVICE[name] for name in ("port", "readiness", "autoscaling")}
SETTINGS = {
    "prices": {"small": "$0.5"},
    "linger": "1m",
    "policy": "spread",
    "max_hourly_cost": 4,
    "quotas": {"vision": "24GiB"},
    "gpu_ids": "index",
    "gpu_limit": "hard",
    "overrun": False,
    "overrun_grace": 0,
    "cards": {"small": 0},
    "memory_threshold": 0.5,
    "disk_threshold": 1,
    "ports": [100, 200],
    "listen": "127.0.0.1:9443",
    "kinds": {"mine": KIND | {"gpu_memory": "2g", "health_check": {"command": "true"}}},
    "docker_socket": True,
    "code_signer": "https://example.com",
    "storage": "s3://bucket/",
    "retention": {"age": "7d", "log_size": "1GiB"},
    "kubernetes": KUBERNETES,
    "kafka": {"bootstrap_servers": "a:1, b:2", "topics": {"events": "e"}, "node_interval": "5s"},
    "webhook": "https://example.com",
    "join_timeout": "5m",
    "orphan_timeout": "1h",
    "lost_node_timeout": 20,
    "max_losses": 3,
}
EVERY_FIELD = {
    ActionSpec: ACTION,
    ServiceSpec: ACTION | SERVICE,
    Kind: ACTION | KIND,
    FleetSettings: SETTINGS,
    KubernetesSettings: KUBERNETES,
}
OTHER_VALUES = st.sampled_from([False, True, 0, 1, 2.5, "1", "6GiB", "1025MiB", "90s", "x", [], {}, ["x"]])


def stored(spec):
    return json.loads(json.dumps(spec.dump()))


def accepted_part(model, fields):
    """Parse as many of the fields as go together."""
    accepted = {"name": "fit"} if model is ServiceSpec else {}
    for name, value in fields.items():
        try:
            model.parse(accepted | {name: value})
        except InvalidInput:
            continue
        accepted[name] = value
    return model.parse(accepted)


@pytest.mark.parametrize("model", EVERY_FIELD)
def test_the_examples_here_cover_every_field(model):
    assert EVERY_FIELD[model].keys() == model.model_fields.keys()


@pytest.mark.parametrize("model", EVERY_FIELD)
@given(data=st.data())
def test_what_was_stored_loads_equal_to_the_original(model, data):
    examples = EVERY_FIELD[model]
    names = data.draw(st.lists(st.sampled_from(list(examples)), unique=True, max_size=8))
    spec = accepted_part(model, {name: data.draw(st.just(examples[name]) | OTHER_VALUES) for name in names})

    loaded = model.from_store(stored(spec))

    assert loaded == spec
    assert (repr(loaded), loaded.dump()) == (repr(spec), spec.dump())


@pytest.mark.parametrize("model", EVERY_FIELD)
def test_a_spec_with_every_field_loads_equal_and_can_be_sent_on(model):
    spec = accepted_part(model, EVERY_FIELD[model])

    assert pickle.loads(pickle.dumps(model.from_store(stored(spec)))) == spec


def test_unknown_fields_are_ignored_at_every_depth():
    settings = FleetSettings.parse(SETTINGS)
    data = stored(settings)
    mine = data["kinds"]["mine"]
    for mapping in (data, data["kafka"], data["kafka"]["topics"], data["ports"], mine, mine["health_check"]):
        mapping["added_later"] = {"any": ["shape"]}

    assert FleetSettings.from_store(data) == settings


def test_a_variable_size_or_length_that_is_refused_later_still_loads(monkeypatch):
    spec = ActionSpec.parse({"command": "x" * 2000, "env": {"LATER": "1"}, "gpu_memory": "80GiB", "gpus": 8})
    monkeypatch.setattr(action_types, "SET_BY_THE_FLEET", {"LATER"})
    monkeypatch.setattr(action_types, "MOST_GPUS", 4)
    monkeypatch.setattr(action, "MOST_SPEC_BYTES", 1000)
    monkeypatch.setattr(units, "_LARGEST_MIB", 1024)

    for name, value in stored(spec).items():
        with pytest.raises(InvalidInput):
            ActionSpec.parse({name: value})
    assert ActionSpec.from_store(stored(spec)) == spec


def refuse(_value):
    raise InvalidInput("is no longer allowed")


class LaterCheck(HealthCheck):
    failures: int = Field(3, le=3)


class LaterAction(ActionSpec):
    """An action's model with a new rule of each ordinary sort."""

    model_config = ConfigDict(str_max_length=6)

    retries: int = Field(0, le=1)
    priority: PositiveInt = 1
    name: Text | None = Field(None, pattern="^[0-9]+$")
    memory: Annotated[Mib, Field(ge=1024)] | None = None
    timeout: Annotated[Seconds, AfterValidator(refuse)] | None = None
    pull: Literal["missing", "always"] = "missing"
    labels: dict[Annotated[str, AfterValidator(refuse)], Text] = {}
    requirements: list[Annotated[Text, Field(max_length=2)]] = []
    health_check: LaterCheck | None = None

    _no_project = field_validator("project")(refuse)

    @model_validator(mode="after")
    def _not_both(self):
        if self.spot and self.preemptible:
            raise InvalidInput("spot and preemptible exclude each other")
        return self


@pytest.mark.parametrize(
    "fields",
    [
        {"retries": 3},
        {"priority": -4},
        {"name": "fit"},
        {"memory": "300MiB"},
        {"timeout": "1m5s"},
        {"pull": "never"},
        {"labels": {"a": "b"}},
        {"requirements": ["numpy"]},
        {"health_check": {"port": 80, "failures": 9}},
        {"project": "vision"},
        {"workdir": "/a/long/path"},
        {"spot": True, "preemptible": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_no_ordinary_new_rule_refuses_what_was_stored(fields):
    data = stored(ActionSpec.parse(fields))
    with pytest.raises(InvalidInput):
        LaterAction.parse(data)

    loaded = LaterAction.from_store(data)

    assert type(loaded) is LaterAction and loaded.dump() == data


def test_a_loaded_spec_has_the_types_that_running_it_needs():
    spec = LaterAction.from_store({"memory": "300MiB", "health_check": {"port": 80, "failures": 9}})

    assert (spec.memory, spec.stop_grace, spec.env) == (300, 30, {})
    assert type(spec.health_check) is LaterCheck and spec.health_check.interval == 10


def test_loaded_specs_share_no_default():
    assert ActionSpec.from_store({}).env is not ActionSpec.from_store({}).env


def test_null_takes_the_default_where_this_release_has_no_use_for_it():
    assert ActionSpec.from_store({"retries": None, "env": None}) == ActionSpec()


def test_all_cards_as_the_first_release_s_agents_stored_them_load():
    spec = ActionSpec.from_store({"gpus": -1, "gpu_memory": "4GiB", "gpu_memory_guess": None})

    assert (spec.gpus, spec.gpu_memory, spec.gpu_memory_guess) == ("all", 4096, None)


def test_a_service_that_later_rules_refuse_can_still_be_scaled():
    spec = ServiceSpec.from_store({"name": "old", "env": {"PORT": "80"}, "autoscaling": {"window": 30.0}})

    assert spec.rescaled(1, 2).dump()["autoscaling"] == {"window": 30, "min_scale": 1, "max_scale": 2}
    with pytest.raises(InvalidInput, match=r"autoscaling: min_scale \(3\) is above max_scale"):
        spec.rescaled(3, 2)


@pytest.mark.parametrize(
    ("model", "data", "problem"),
    [
        (ActionSpec, ["command"], "should be a mapping of fields to values, not list"),
        (ActionSpec, None, "should be a mapping"),
        (ActionSpec, {"command": {"a": 1}}, "command"),
        (ActionSpec, {"gpus": "some"}, "gpus"),
        (ActionSpec, {"gpu_memory": "much"}, "gpu_memory: 'much' is not a size"),
        (ActionSpec, {"cpus": float("nan")}, "cpus: should be a finite number"),
        (ActionSpec, {"env": ["A"]}, "env: should be a valid dictionary"),
        (ActionSpec, {"health_check": {"port": []}}, "health_check.port: should be a valid integer"),
        (ServiceSpec, {}, "name: is required"),
        (FleetSettings, {"kinds": {"a": 5}}, "kinds.a: should be a mapping"),
    ],
)
def test_data_of_the_wrong_shape_is_named(model, data, problem):
    with pytest.raises(InvalidInput, match=rf"The stored {model.__name__} cannot be read \({problem}"):
        model.from_store(data)


def test_a_model_may_contain_itself():
    class Step(Spec):
        memory: Mib | None = None
        then: "list[Step]" = []

    spec = Step.parse({"then": [{"then": [{"memory": "1g"}]}]})

    assert Step.from_store(stored(spec)) == spec


def test_a_node_type_loads_equal_whatever_a_later_release_adds():
    cards = (CardOffer("L4", 23034), CardOffer("L4", None))
    node_type = NodeType("gpu", 4, 16384, cards, price=0.8, notice=NoticeSource("aws", "http://127.0.0.1"))
    data = json.loads(json.dumps(node_type.dump()))
    for mapping in (data, data["cards"][0], data["notice"]):
        mapping["added_later"] = 1

    assert NodeType.load(data) == node_type
