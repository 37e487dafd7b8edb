"""Which role may use which route. A released route keeps its role."""

import re

import pytest
from fastapi import APIRouter

from rayfleet_actors.head.api import cluster
from rayfleet_actors.head.api.app import build_app, document
from rayfleet_actors.head.api.guard import guarded_router

ROUTES = {
    "anyone": ["GET /", "GET /dashboard/{name}", "GET /health"],
    "read-only": [
        "GET /metrics",
        "GET /openapi.json",
        "GET /v1/actions",
        "GET /v1/actions/{id}",
        "GET /v1/actions/{id}/logs",
        "POST /v1/actions/{id}/group-logs",
        "GET /v1/actions/{id}/outputs",
        "GET /v1/actions/{id}/samples",
        "GET /v1/actions/{id}/why",
        "GET /v1/cluster",
        "GET /v1/code/{digest}",
        "GET /v1/cost",
        "GET /v1/counts",
        "GET /v1/events",
        "GET /v1/leases/{id}",
        "GET /v1/leases/{id}/end",
        "GET /v1/newest-actions",
        "GET /v1/node-checks",
        "GET /v1/node-types",
        "GET /v1/nodes",
        "GET /v1/secrets",
        "GET /v1/services",
        "GET /v1/services/{name}",
        "GET /v1/services/{name}/logs",
        "GET /v1/trees/{tree}",
        "POST /v1/dry-run",
        "POST /v1/dry-run/service",
        "POST /v1/objects/locate",
        "POST /v1/wait",
    ],
    "submit": [
        "DELETE /v1/actions/{id}",
        "DELETE /v1/leases/{id}",
        "DELETE /v1/services/{name}",
        "DELETE /v1/streams/{stream}",
        "GET /v1/actions/{id}/terminal",
        "GET /v1/services/{name}/token",
        "GET /v1/streams/{stream}",
        "POST /v1/actions",
        "POST /v1/actions/{id}/restart",
        "POST /v1/actions/{id}/stop",
        "POST /v1/actions/{id}/streams",
        "POST /v1/actions/{id}/terminal",
        "POST /v1/delete",
        "POST /v1/function-workers",
        "POST /v1/function-workers/{id}/keep",
        "POST /v1/function-workers/{id}/tunnel",
        "POST /v1/leases",
        "POST /v1/leases/{id}/hold",
        "POST /v1/objects/offer",
        "POST /v1/services",
        "POST /v1/services/{name}/scale",
        "POST /v1/streams/{stream}",
        "POST /v1/trees",
        "PUT /v1/actions/{id}/terminal/size",
        "PUT /v1/code/{digest}",
        "PUT /v1/streams/{stream}/size",
    ],
    "admin": [
        "DELETE /v1/secrets/{name}",
        "DELETE /v1/shutdown",
        "DELETE /v1/tokens/{id_or_user}",
        "GET /v1/tokens",
        "POST /v1/nodes",
        "POST /v1/nodes/{node}/{operation}",
        "POST /v1/shutdown",
        "POST /v1/tokens",
        "PUT /v1/secrets/{name}",
    ],
}
ROLE_OF = {route: role for role, routes in ROUTES.items() for route in routes}


@pytest.fixture(scope="module")
def statuses(rig):
    """Asks without a token, then with one of each role from the least up."""
    tokens = [rig.fleet.create_token("ann", role)["token"] for role in ("read-only", "submit", "admin")]
    credentials = ["", *(f"Bearer {token}" for token in tokens)]

    def ask(route, content=b""):
        method, path = re.sub(r"\{\w+\}", "x", route).split()
        return [
            rig.http.request(method, path, content=content, headers={"authorization": each}).status_code
            for each in credentials
        ]

    return ask


def test_every_route_declares_its_role_in_the_table():
    routes = build_app().state.routes
    declared = {f"{method} {route.path}": route.access.role for route in routes for method in route.methods}
    assert declared == ROLE_OF


def test_the_document_states_each_operations_role():
    paths = document(build_app())["paths"]
    operations = {f"{method.upper()} {path}": each for path in paths for method, each in paths[path].items()}
    assert len(operations) > 40
    for route, operation in operations.items():
        assert operation["x-role"] == ROLE_OF[route]
        assert (operation.get("security") == []) == (ROLE_OF[route] == "anyone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "refusals"),
    [("anyone", []), ("read-only", [401]), ("submit", [401, 403]), ("admin", [401, 403, 403])],
)
def test_a_route_refuses_exactly_the_roles_below_its_own(statuses, role, refusals):
    for route in ROUTES[role]:
        answers = statuses(route)
        assert answers[: len(refusals)] == refusals, route
        assert not {401, 403} & set(answers[len(refusals) :]), route


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ("GET /v1/nothing", [401, 404, 404, 404]),
        ("POST /v1/nothing", [401, 403, 404, 404]),
        ("POST /v1/dry-run/nothing", [401, 404, 404, 404]),
        ("GET /v1/tokens/a/b", [401, 403, 403, 404]),
        ("PUT /v1/nodes", [401, 403, 403, 405]),
        ("HEAD /v1/nothing", [401, 404, 404, 404]),
        ("POST /health", [401, 403, 405, 405]),
        ("GET /health/", [401, 404, 404, 404]),
        ("GET /dashboard/a/b", [404, 404, 404, 404]),
    ],
)
def test_a_request_without_a_route_is_judged_like_those_beside_it(statuses, route, expected):
    assert statuses(route) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "refusals"),
    [("/health", []), ("/v1/nodes", [401]), ("/v1/tokens", [401, 403, 403])],
)
def test_head_is_refused_to_the_same_roles_as_get(statuses, path, refusals):
    """To the other roles, FastAPI answers as for GET, or in its older versions with 405."""
    answers = statuses(f"HEAD {path}")
    assert answers[: len(refusals)] == refusals
    assert set(answers[len(refusals) :]) <= {200, 405}


@pytest.mark.slow
def test_the_token_and_its_role_are_checked_before_the_body(statuses):
    assert statuses("POST /v1/tokens", b"{") == [401, 403, 403, 400]


def test_a_route_without_a_role_cannot_be_defined_or_served(monkeypatch):
    async def forgotten():
        pass

    for router in (guarded_router(), build_app()):
        with pytest.raises(TypeError, match="/v1/new declares no role"):
            router.get("/v1/new")(forgotten)

    unguarded = APIRouter()
    unguarded.get("/v1/new")(forgotten)
    monkeypatch.setattr(cluster, "router", unguarded)
    with pytest.raises(TypeError, match="is not guarded"):
        build_app()
