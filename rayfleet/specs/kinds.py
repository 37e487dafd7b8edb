"""Kinds: named presets for an action. The built-in ones are in kinds.yaml; a cluster file adds to them."""

import secrets
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.action_types import Id, Variable
from rayfleet.specs.container import parse_port, parse_volume
from rayfleet.specs.container_options import parse_device
from rayfleet.specs.data import ALL_VISIBLE
from rayfleet.specs.fields import InvalidFields, Text, one_or_many, suggestion
from rayfleet.specs.programs import without_other_program
from rayfleet.specs.service import Autoscaling, Readiness, ServicePort, ServiceSpec

# These only make sense together, so whoever gives one of the first two decides them all.
_GPU_REQUEST = ("gpu_memory", "gpus", "split", "gpu_memory_guess")
_MERGED_BY_NAME = ("env", "secrets", "labels", "ulimits", "autoscaling")
_FOR_SERVICES = ("port", "readiness", "autoscaling")
# A cluster may have had its own kind of such a name before the built-in came, so it takes nothing from that.
_LATER_BUILT_INS = ("vllm",)
_MERGED_BY_TARGET: dict[str, Callable[[str], Hashable]] = {
    "ports": lambda port: (parse_port(port).port, parse_port(port).protocol),
    "volumes": lambda volume: parse_volume(volume).target,
    "devices": lambda device: parse_device(device).target,
    "generated_secrets": str,
    "requires": str,
}


def _check_requirement(name: str) -> str:
    if name not in ActionSpec.model_fields and not (name.startswith("env.") and name[4:].isidentifier()):
        raise InvalidInput(f"{name[:40]!r} is neither a field of an action nor like env.NAME")
    return name


_Requirement = Annotated[str, AfterValidator(_check_requirement)]


class Kind(ActionSpec):
    """An action's fields, of which `kind` names the kind that this one builds on."""

    description: Text | None = None
    generated_secrets: Annotated[list[Variable], BeforeValidator(one_or_many)] = Field([])
    requires: Annotated[list[_Requirement], BeforeValidator(one_or_many)] = Field([])

    # Only a service takes these.
    port: ServicePort | None = None
    readiness: Readiness | None = None
    autoscaling: Autoscaling | None = None

    @model_validator(mode="after")
    def _fits_many_actions(self) -> Self:
        for name in ("id", "after", "resume_from"):
            if getattr(self, name):
                raise InvalidInput(f"{name} belongs to one action, not to a kind; remove it")
        if self.env_file:
            raise InvalidInput(
                "env_file is read where an action is submitted; give a kind its variables as env"
            )
        return self


def _check_kinds(kinds: dict[str, Kind]) -> dict[str, Kind]:
    for name in kinds:
        try:
            resolve_kind(name, kinds)
        except InvalidInput as error:
            raise InvalidInput(f"{name}: {error}") from None
    return kinds


Kinds = Annotated[dict[Id, Kind], AfterValidator(_check_kinds)]


@cache
def built_in_kinds() -> Mapping[str, Kind]:
    data = yaml.safe_load(files(__package__).joinpath("kinds.yaml").read_text("utf-8"))
    return {name: Kind.parse(fields, at=(name,)) for name, fields in data.items()}


def resolve_kind(name: str, kinds: Mapping[str, Kind]) -> Kind:
    """Merge a kind with all that it builds on."""
    merged: dict[str, Any] = {}
    for layer in reversed(_layers(name, kinds)):
        merged = _merge(merged, layer.dump())
    return Kind.parse(merged)


def _layers(name: str, kinds: Mapping[str, Kind]) -> list[Kind]:
    """List a kind and its bases, topmost first. One of the cluster's lies over the built-in of its name."""
    layers: list[Kind] = []
    chain: list[str] = []
    while name not in chain:
        chain.append(name)
        found = _named(name, kinds)
        top = found[0]
        if top.kind is None:
            return layers + found
        layers.append(top)
        name = top.kind
    circle = " -> ".join([*chain, name])
    raise InvalidFields([(("kind",), f"{circle} builds on itself; remove one of these `kind` fields")])


def _named(name: str, kinds: Mapping[str, Kind]) -> list[Kind]:
    """Find the cluster's kind of this name and the built-in one. There is at least one."""
    built_in = built_in_kinds()
    if name in kinds and name in _LATER_BUILT_INS:
        return [kinds[name]]
    found = [source[name] for source in (kinds, built_in) if name in source]
    if not found:
        hint = suggestion(name, list({**built_in, **kinds}))
        raise InvalidFields([(("kind",), f"there is no kind {name!r}; {hint}")])
    return found


def apply_kind(spec: ActionSpec, kinds: Mapping[str, Kind], *, is_restart: bool = False) -> ActionSpec:
    """Fill in what the action's kind gives and the user did not. Doing it twice changes nothing."""
    if spec.kind is None:
        return spec
    kind = resolve_kind(spec.kind, kinds)
    preset = {name: value for name, value in kind.dump().items() if name in ActionSpec.model_fields}
    if is_restart:
        # To one that was accepted without them, they would cost its container and what was rescued from it.
        preset = _without_notebooks(preset)
    action = ActionSpec.parse(_merge(preset, spec.dump()))
    if missing := [name for name in kind.requires if not _is_given(action, name)]:
        message = f"is required by the kind {spec.kind}; add it"
        raise InvalidFields([(tuple(name.split(".")), message) for name in missing])
    return action


def apply_kind_to_service(spec: ServiceSpec, kinds: Mapping[str, Kind]) -> ServiceSpec:
    """Fill in the kind's fields for services. Its others are applied to each replica, as to any action."""
    if spec.kind is None:
        return spec
    replica = apply_kind(ActionSpec.parse(spec.action()), kinds)
    spec.check_port(replica)
    kind = resolve_kind(spec.kind, kinds)
    preset = {name: value for name, value in kind.dump().items() if name in _FOR_SERVICES}
    if replica.image is None or replica.network != "bridge":
        preset.pop("port", None)
    return ServiceSpec.parse(_merge(preset, spec.dump()))


def generate_secrets(spec: ActionSpec, kinds: Mapping[str, Kind]) -> dict[str, str]:
    """Make fresh values for one attempt, by variable. They are not stored: `rayfleet exec` reads them."""
    if spec.kind not in kinds and spec.kind not in built_in_kinds():  # as after the cluster file changed
        return {}
    assert spec.kind
    wanted = resolve_kind(spec.kind, kinds).generated_secrets
    return {name: secrets.token_hex(24) for name in wanted if name not in spec.env | spec.secrets}


def _is_given(action: ActionSpec, name: str) -> bool:
    field, _, variable = name.partition(".")
    if variable:
        return bool(action.env.get(variable) or action.secrets.get(variable))
    if field == "command" and action.script:
        return True
    return getattr(action, field) not in (None, [], {})


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Lay one spec's fields over another's."""
    under = _without_rivals(under, over)
    merged = under | over
    for name in under.keys() & over.keys():
        if name in _MERGED_BY_NAME:
            merged[name] = under[name] | over[name]
        elif target := _MERGED_BY_TARGET.get(name):
            replaced = set(map(target, over[name]))
            merged[name] = [item for item in under[name] if target(item) not in replaced] + over[name]
    return merged


def _without_notebooks(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the fields by which `jupyter`, or a kind that builds on it, keeps its notebooks."""
    if fields.get("outputs") != [ALL_VISIBLE]:
        return fields
    return {name: value for name, value in fields.items() if name not in ("outputs", "sync")}


def _without_rivals(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Drop from `under` what would contradict `over`: its program, its cards, or a variable's source."""
    under = without_other_program(under, over)
    if over.get("pool"):  # a pod keeps no outputs
        under = _without_notebooks(under)
    dropped: set[str] = set()
    if "gpu_memory" in over or "gpus" in over:
        dropped.update(_GPU_REQUEST)
    if over.get("tty") and over.keys() & {"command", "script"}:  # a shell is not the kind's server
        dropped.add("health_check")
    if over.get("gpus") == 0:
        dropped.add("gpu_model")
    kept = {name: value for name, value in under.items() if name not in dropped}
    for name, rival in (("env", "secrets"), ("secrets", "env")):
        if name in kept:
            kept[name] = {key: value for key, value in kept[name].items() if key not in over.get(rival, {})}
    return kept
