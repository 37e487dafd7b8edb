"""JSON Schemas of the files that users write, made from the models that check them."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, core_schema

from rayfleet.cli.action_flags import FLAGS
from rayfleet.specs import cluster, fields
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.service import ServiceSpec
from rayfleet.specs.settings import FleetSettings

Schema = dict[str, Any]

# Where a flag's help speaks of other flags.
_IN_A_FILE = {
    "command": "A list is executed, with $(PORT) and $(RAYFLEET_…) expanded; a string goes to `sh -c`.",
    "env_file": "`.env` files, whose variables are set unless env sets them.",
    "gpus": "Whole cards, or `all`; with gpu_memory, that much on each.",
    "health_check": "A command, or a port with an optional HTTP path.",
}
_KINDS: dict[str, Schema] = {
    cluster._TEXT: {"type": "string"},
    cluster._COUNT: {"type": "integer", "minimum": 0},
    cluster._NUMBER: {"type": "number", "minimum": 0},
    cluster._SWITCH: {"type": "boolean"},
    cluster._MAPPING: {"type": "object"},
    cluster._TEXTS: {"type": "array", "items": {"type": "string"}},
}


class _AsTyped(GenerateJsonSchema):
    """Makes schemas that allow the models' shorthands, so that an editor flags no valid file."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        inner = super().function_before_schema(schema)
        validator = schema["function"]["function"]
        if validator is fields.one_or_many:
            return {"anyOf": [inner, inner.get("items", {})]}
        if validator is fields._text:
            return inner | {"type": ["string", "number", "boolean"]}
        if inner.get("type") == "number":  # $0.53, or 70%
            return inner | {"type": ["number", "string"]}
        return inner

    def field_title_should_be_set(self, schema: CoreSchema | Any) -> bool:
        return False


def _of(model: type[BaseModel]) -> tuple[Schema, Schema]:
    """Give the model's schema, and the definitions that it refers to."""
    schema = model.model_json_schema(schema_generator=_AsTyped)
    if issubclass(model, ActionSpec):
        for name, (_, text) in FLAGS.items():
            schema["properties"][name]["description"] = _IN_A_FILE.get(name, text)
        schema["properties"]["secrets"]["type"] = ["object", "array", "string"]
    schema.pop("description", None)
    return schema, schema.pop("$defs", {})


def _published(title: str, schema: Schema, definitions: Schema) -> Schema:
    return {"$schema": _AsTyped.schema_dialect, **schema, "title": f"rayfleet {title}", "$defs": definitions}


def _action() -> Schema:
    action, definitions = _of(ActionSpec)
    one = {"$ref": "#/$defs/Action"}
    return _published(
        "actions", {"anyOf": [one, {"type": "array", "items": one}]}, definitions | {"Action": action}
    )


def _service() -> Schema:
    return _published("service", *_of(ServiceSpec))


def _section(known: Mapping[str, str], **own: Schema) -> Schema:
    properties = {name: _KINDS.get(kind, {}) for name, kind in known.items()} | own
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _cluster() -> Schema:
    settings, definitions = _of(FleetSettings)
    for name, short in (("retention", ["string", "number"]), ("listen", ["string", "integer", "boolean"])):
        settings["properties"][name] = {"anyOf": [settings["properties"][name], {"type": short}]}
    provider = _section(
        cluster._SSH_PROVIDER,
        type={"const": "external"},
        module={"const": cluster.PROVIDER_MODULE},
        cloud={"enum": list(cluster.CLOUDS)},
        fleet=settings | {"type": ["object", "null"]},
    )
    node_type = _section(cluster._NODE_TYPE, docker=_section(cluster._TYPE_DOCKER)) | {
        "required": ["node_config"]
    }
    file = _section(
        cluster._FILE,
        # Its other keys are those of Ray's provider for the cloud.
        provider=provider | {"additionalProperties": True, "required": ["type", "module", "cloud"]},
        auth=_section(cluster._AUTH),
        docker=_section(cluster._DOCKER),
        available_node_types={"type": "object", "additionalProperties": node_type},
    )
    required = [
        "cluster_name",
        "max_workers",
        "provider",
        "head_node_type",
        "available_node_types",
        *cluster._SETUP,
    ]
    return _published("cluster", file | {"required": required}, definitions)


SCHEMAS: dict[str, Callable[[], Schema]] = {"action": _action, "service": _service, "cluster": _cluster}
