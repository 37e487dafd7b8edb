"""Calls Kubernetes through its official client, off the event loop.

Objects are plain JSON, and every failure is either Unreachable or Refused.
"""

import asyncio
import json
import os
import threading
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import yaml

from rayfleet.errors import FleetError, InvalidInput, Unavailable, require_extra
from rayfleet.specs.kubernetes import KubernetesSettings

Object = dict[str, Any]
T = TypeVar("T")

_CALLS_AT_ONCE = 8
_MOST_STREAMS = 2000  # each takes a thread and a connection
_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 30
_PAGE = 500
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Unreachable(Unavailable):
    """There was no answer, so it is worth trying again. The request may have been carried out."""


class Refused(InvalidInput):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class OverQuota(Refused):
    """The namespace's quota is used up, which passes as other work ends."""


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def manifest(self, metadata: Object, **body: Any) -> Object:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **body}


JOB = Kind("batch/v1", "Job", "jobs")
POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
AUTOSCALER = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
KNATIVE = Kind("serving.knative.dev/v1", "Service", "services")
RAY_CLUSTER = Kind("ray.io/v1", "RayCluster", "rayclusters")


class _Connection(NamedTuple):
    client: Any
    namespace: str


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._connection: _Connection | None = None
        self._connecting = threading.Lock()
        self._calls = ThreadPoolExecutor(_CALLS_AT_ONCE, "kubernetes")
        self._streams = ThreadPoolExecutor(_MOST_STREAMS, "kubernetes-stream")
        self._streams_open = 0

    @property
    def is_crowded(self) -> bool:
        """Whether keeping more logs open would leave the watches and `exec` without threads."""
        return self._streams_open > _MOST_STREAMS // 4

    def close(self) -> None:
        for threads in (self._calls, self._streams):
            threads.shutdown(wait=False, cancel_futures=True)

    async def namespace(self) -> str:
        return (await _in_thread(self._calls, self._connect)).namespace

    async def offers(self, kind: Kind) -> bool:
        try:
            found = await self._json("GET", kind.root)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return False
        return any(resource["name"] == kind.plural for resource in found["resources"])

    async def get(self, kind: Kind, name: str) -> Object | None:
        return await self._unless_missing("GET", _path(kind, name))

    async def snapshot(self, kind: Kind, **selectors: str) -> tuple[list[Object], str]:
        """List the objects, and give the version from which to watch them."""
        found = []
        query = {**selectors, "limit": str(_PAGE)}
        while True:
            page = await self._json("GET", _path(kind), query)
            found += page["items"]
            if not page["metadata"].get("continue"):
                return found, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    async def find(self, kind: Kind, selector: str) -> list[Object]:
        return (await self.snapshot(kind, labelSelector=selector))[0]

    async def create(self, kind: Kind, manifest: Object) -> Object:
        """Create an object. If one of that name is already there, give that one."""
        try:
            return await self._json("POST", _path(kind), body=manifest)
        except Refused as refusal:
            if refusal.status != 409:
                raise
            found = await self.get(kind, manifest["metadata"]["name"])
            if found is None:
                raise
            return found

    async def apply(self, kind: Kind, manifest: Object) -> Object:
        path = _path(kind, manifest["metadata"]["name"])
        return await self._json("PATCH", path, {"fieldManager": "rayfleet", "force": "true"}, manifest)

    async def delete(self, kind: Kind, name: str, propagation: str = "Background") -> None:
        await self._unless_missing("DELETE", _path(kind, name), {"propagationPolicy": propagation})

    async def delete_all(self, kind: Kind, selector: str) -> None:
        query = {"labelSelector": selector, "propagationPolicy": "Background"}
        await self._unless_missing("DELETE", _path(kind), query)

    async def stream(
        self, kind: Kind, name: str, query: Mapping[str, str], silence: float
    ) -> AsyncGenerator[bytes, None]:
        """Yield a reply as it arrives. `silence` is how long it may say nothing."""
        path = _path(kind, name)
        response = None
        self._streams_open += 1
        try:
            response = await self.wait_for(lambda: self._send("GET", path, query, None, silence))
            while data := await self.wait_for(partial(response.read1, 2**16)):
                yield data
        finally:
            self._streams_open -= 1
            if response is not None:
                with suppress(ValueError, RuntimeError, OSError):  # it has ended by itself
                    response.shutdown()
                    self._streams.submit(response.close)

    async def socket(self, pod: str, subresource: str, query: list[tuple[str, str]]) -> Any:
        """Connect to a pod, and give a WebSocket of the `websocket-client` package."""

        def connect() -> Any:
            from kubernetes.stream import ws_client

            url, headers = self._address(_path(POD, f"{pod}/{subresource}"), urlencode(query))
            configuration = self._connect().client.configuration
            return ws_client.create_websocket(configuration, ws_client.get_websocket_url(url), headers)

        return await self.wait_for(connect)

    async def wait_for(self, work: Callable[[], T]) -> T:
        """Run what may block for long, without delaying short calls."""
        return await _in_thread(self._streams, work)

    async def _unless_missing(
        self, method: str, path: str, query: Mapping[str, str] | None = None
    ) -> Object | None:
        try:
            return await self._json(method, path, query)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    async def _json(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: Object | None = None
    ) -> Object:
        def call() -> Object:
            return dict(json.loads(self._send(method, path, query or {}, body, _ANSWER_SECONDS).data))

        return await _in_thread(self._calls, call)

    def _send(self, method: str, path: str, query: Mapping[str, str], body: Any, silence: float) -> Any:
        url, headers = self._address(path, urlencode(query))
        headers["Content-Type"] = "application/json"
        if method == "PATCH":
            headers["Content-Type"] = "application/apply-patch+yaml"
        client = self._connect().client
        response = client.call_api(method, url, headers, body, None, (_CONNECT_SECONDS, silence)).response
        if response.status < 300:
            return response
        if response.status == 401:
            self._connection = None  # the kubeconfig may have been renewed
        raise failure(response.status, _message(response.data))

    def _address(self, path: str, query: str) -> tuple[str, dict[str, str]]:
        client, namespace = self._connect()
        _, url, headers, *_ = client.param_serialize(
            "GET", path, {"namespace": namespace}, auth_settings=["BearerToken"]
        )
        return f"{url}?{query}", headers

    def _connect(self) -> _Connection:
        with self._connecting:
            connection = self._connection or _load(self._settings)
            self._connection = connection
            return connection


def failure(status: int, message: str) -> FleetError:
    """Translate an error of Kubernetes into a type. Nothing above this reads its message."""
    if status == 401:
        return Unreachable("Kubernetes does not accept the head's credentials; renew its kubeconfig")
    if status in (408, 429) or status >= 500:
        return Unreachable(f"Kubernetes cannot answer: {message}")
    if "exceeded quota" in message:  # it has no code of its own, only the 403 of any other denial
        return OverQuota(f"Kubernetes refused: {message}", status)
    return Refused(f"Kubernetes refused: {message}", status)


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])[:2000]
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace")


def _path(kind: Kind, name: str = "") -> str:
    return f"{kind.root}/namespaces/{{namespace}}/{kind.plural}/{quote(name)}".rstrip("/")


async def _in_thread(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work)
    except FleetError:
        raise
    except Exception as error:  # the client passes on those of urllib3, ssl, websocket and log-in plugins
        raise Unreachable(f"Kubernetes cannot be reached: {str(error)[:300]}") from error


def _load(settings: KubernetesSettings) -> _Connection:
    try:
        kubernetes = require_extra("kubernetes", "kubernetes")
    except InvalidInput as error:
        raise Unreachable(str(error)) from None
    configuration = kubernetes.client.Configuration()
    files = settings.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    if any(os.path.isfile(os.path.expanduser(file)) for file in files.split(os.pathsep)):
        namespace = _read_kubeconfig(kubernetes.config.kube_config, files, settings.context, configuration)
    elif "KUBERNETES_SERVICE_HOST" in os.environ and not (settings.kubeconfig or settings.context):
        kubernetes.config.load_incluster_config(configuration)
        namespace = _OWN_NAMESPACE.read_text().strip()
    else:
        raise Unreachable(
            f"The head has no kubeconfig at {files}; put one there with file_mounts, "
            "or set provider.fleet.kubernetes.kubeconfig"
        )
    configuration.retries = False
    configuration.connection_pool_maxsize = 4 * _CALLS_AT_ONCE
    return _Connection(
        kubernetes.client.ApiClient(configuration), settings.namespace or namespace or "default"
    )


def _read_kubeconfig(module: Any, files: str, context: str | None, configuration: Any) -> str | None:
    """Fill in the configuration, and give the context's namespace."""
    try:
        merged = module.KubeConfigMerger(files).config
        loader = module.KubeConfigLoader(merged, active_context=context, config_base_path=None)
        loader.load_and_set(configuration)
    except yaml.YAMLError:  # its message would quote the file, which contains credentials
        raise Unreachable(f"The head's kubeconfig {files} is not valid YAML; replace it") from None
    except module.ConfigException as error:
        raise Unreachable(f"The head's kubeconfig {files} cannot be used: {error}") from None
    namespace: str | None = loader.current_context["context"].get("namespace")
    return namespace
