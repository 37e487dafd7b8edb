"""The variables that an attempt runs with."""

import os
import re
import sys
from collections.abc import Mapping

from rayfleet.specs.variables import extended_over, thread_limits
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.protocol.messages import AgentConfig

_INHERITED = {
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR"),
    *("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CUDA_MPS_PIPE_DIRECTORY", "CONDA_PREFIX"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "HF_HOME"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
}
# How the node reaches packages and Pythons.
_FOR_INSTALLING = re.compile(
    r"PIP_((EXTRA_)?INDEX_URL|TRUSTED_HOST|(CLIENT_)?CERT|CONFIG_FILE|PROXY|RETRIES|(DEFAULT_)?TIMEOUT)"
    r"|UV_((DEFAULT_|EXTRA_)?INDEX.*|INSECURE_HOST|HTTP_.*|OFFLINE|NATIVE_TLS|SYSTEM_CERTS|TLS_CA_STORE)"
    r"|UV_PYTHON_(INSTALL_MIRROR|DOWNLOADS.*)"
)
_UVS_INDEXES = {
    "PIP_INDEX_URL": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "PIP_EXTRA_INDEX_URL": ("UV_INDEX", "UV_EXTRA_INDEX_URL"),
}


def inherited(node: Mapping[str, str]) -> dict[str, str]:
    """Select what a process gets of the agent's own environment."""
    env = {name: node[name] for name in _INHERITED if name in node}
    # So that `python` is found on a node whose only one is the fleet's own.
    env["PATH"] = os.pathsep.join([env.get("PATH") or os.defpath, os.path.dirname(sys.executable)])
    if home := node.get("RAYFLEET_USER_HOME"):  # a local node's own home is not the user's
        env["HOME"] = home
    return env


def for_installing(node: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """Lay an attempt's variables over the node's for pip and uv. Its index wins, whichever tool it names."""
    outdone = {name for pips, uvs in _UVS_INDEXES.items() if own.get(pips) for name in uvs}
    chosen = {name: node[name] for name in node if _FOR_INSTALLING.fullmatch(name) and name not in outdone}
    return chosen | dict(own)


def of_attempt(job: Job, config: AgentConfig, outputs: str, under: Mapping[str, str]) -> dict[str, str]:
    """Return an attempt's own variables, which will lie over `under`: the node's, or the image's.

    `outputs` is that folder as the attempt sees it.
    """
    launch = job.launch
    spec = launch.spec
    defaults = {"PYTHONUNBUFFERED": "1", **thread_limits(spec.cpus, spec.env)}
    env = {**defaults, **launch.env, **extended_over(under, spec.env), **launch.secrets, **job.env}
    if launch.replica:
        env["PORT"] = str(job.ports[0].port)
        is_bridged = spec.image and spec.network == "bridge"
        env["RAYFLEET_PORT_ADDRESS"] = "0.0.0.0" if is_bridged else job.ports[0].address
    uuids = ",".join(piece["uuid"] for piece in launch.slices)
    return env | {
        "CUDA_VISIBLE_DEVICES": uuids,  # the limiter may put indexes in their place
        "RAYFLEET_GPU_UUIDS": uuids,
        "RAYFLEET_ACTION_ID": launch.key.action,
        "RAYFLEET_ATTEMPT": str(launch.key.number),
        "RAYFLEET_NODE_ID": config.node_id,
        "RAYFLEET_GPU_MEMORY_MIB": str(max((piece["memory_mib"] for piece in launch.slices), default=0)),
        "RAYFLEET_OUTPUT_DIR": outputs,
    }
