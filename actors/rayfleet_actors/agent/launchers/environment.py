"""The variables that an attempt runs with."""

import os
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
_FOR_PIP = {"PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_CERT", "PIP_CONFIG_FILE"}


def inherited(node: Mapping[str, str]) -> dict[str, str]:
    """Select what a process gets of the agent's own environment."""
    env = {name: node[name] for name in _INHERITED if name in node}
    # So that `python` is found on a node whose only one is the fleet's own.
    env["PATH"] = os.pathsep.join([env.get("PATH") or os.defpath, os.path.dirname(sys.executable)])
    if home := node.get("RAYFLEET_USER_HOME"):  # a local node's own home is not the user's
        env["HOME"] = home
    return env


def for_pip(node: Mapping[str, str]) -> dict[str, str]:
    return {name: node[name] for name in _FOR_PIP if name in node}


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
