import json
from pathlib import Path

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.api.app import build_app, document

pytestmark = pytest.mark.slow
PUBLISHED = Path(__file__).parents[2] / "docs/openapi.json"
WRITE_IT = "python -m rayfleet_actors.head.api.app > docs/openapi.json"


def outline(schema):
    """What callers depend on, without the details that differ between versions of FastAPI."""
    operations = {
        (method, path): (
            operation["x-role"],
            sorted(parameter["name"] for parameter in operation.get("parameters", ())),
        )
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    }
    models = schema["components"]["schemas"]
    return operations, {name: sorted(model.get("properties", ())) for name, model in models.items()}


def test_the_published_document_is_current():
    assert outline(json.loads(PUBLISHED.read_text())) == outline(document(build_app())), f"run: {WRITE_IT}"


def assert_sound(response):
    assert response.status_code < 500, response.text
    assert "Traceback" not in response.text


def test_no_generated_request_gets_a_server_error_or_an_answer_outside_the_document(rig):
    """Nothing that is accepted here runs: the fleet has no capacity."""
    known = rig.fleet.submit("true", gpu_memory="1GiB").id
    schema = schemathesis.openapi.from_dict(rig.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 30
    for operation in operations:
        if not operation.path.endswith("/hold"):  # it answers only when a lease ends
            fuzz(rig, operation, known)


def fuzz(rig, operation, known):
    @settings(max_examples=8)
    @given(operation.as_strategy(), st.booleans())
    def ask(case, of_known_action):
        (case.query or {}).pop("wait", None)
        if of_known_action and "id" in (case.path_parameters or {}):
            case.path_parameters["id"] = known
        response = case.call(base_url=rig.url, headers={"authorization": f"Bearer {rig.token}"})
        assert_sound(response)
        if response.status_code == 200 and "json" in response.headers["content-type"][0]:
            operation.validate_response(response)

    ask()


ODD = st.sampled_from(
    ["", "\0", "1GiB", "auto", "all", "-1", "1e999", "a=b", "80:80", "../x", "redis", 2**64, 1e308]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | ODD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(sorted(ActionSpec.model_fields)), ODD | VALUES, max_size=2))
def test_no_value_in_any_field_of_an_action_gets_a_server_error(rig, fields):
    rig.http.post("/v1/actions", json={"actions": [{"id": "changed", "command": "true"}]})
    for path in ("/v1/actions", "/v1/dry-run", "/v1/leases"):
        base = {"gpu_memory": "1GiB"} if "leases" in path else {"command": "true"}
        assert_sound(rig.http.post(path, json={"actions": [base | fields]}))
    assert_sound(rig.http.post("/v1/actions/changed/restart", json={"changes": fields}))
