"""Makes the order that starts an attempt on its node."""

from collections.abc import Iterable
from typing import Protocol

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.kinds import generate_secrets
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.actions.inputs import Inputs
from rayfleet_actors.head.scheduler.actions.part_names import cluster_key
from rayfleet_actors.head.store.keepsakes import Keepsake
from rayfleet_actors.head.store.records import Action, Attempt
from rayfleet_actors.protocol.messages import Launch, Submitter
from rayfleet_actors.protocol.workers import WorkerOf

SIZING_BYTES = 64  # the most by which `sized` lengthens a spec


class SecretStore(Protocol):
    def missing(self, names: Iterable[str]) -> list[str]: ...
    def values(self, names: Iterable[str]) -> dict[str, str]: ...
    def token_for(self, subject: str) -> str: ...


class Launches:
    def __init__(self, config: FleetConfig, secrets: SecretStore, inputs: Inputs) -> None:
        self._config = config
        self._secrets = secrets
        self._inputs = inputs

    def make(self, action: Action, attempt: Attempt) -> Launch:
        """Make the order. Raises NotFound or Conflict if one of its secrets or inputs cannot be had."""
        spec = action.spec
        inputs = self._inputs.settle(action)
        snapshot = self._inputs.snapshot(action)
        variables = dict(attempt.env)
        if action.service is not None:
            variables["RAYFLEET_PATH_PREFIX"] = f"/{action.service}"
        return Launch(
            action.key,
            sized(spec, attempt.need),
            attempt.slices,
            cpus=attempt.need.milli_cpus / 1000,
            whole_cards=bool(attempt.slices) and attempt.need.gpu_mib is None,
            env={name: value for name, value in variables.items() if name not in spec.env},
            secrets=self._secret_variables(spec) | self._ray_token(action, attempt),
            submitter=Submitter(action.folder, action.path),
            restore_outputs=snapshot is not None,
            same_container=action.same_container,
            replica=action.service is not None or action.of_executor,
            user=action.user,
            lease=action.lease,
            inputs=inputs,
            snapshot=snapshot,
            keepsake=self._keepsake(action, snapshot),
            worker_of=_worker_of(action),
        )

    def _ray_token(self, action: Action, attempt: Attempt) -> dict[str, str]:
        """Give the head and the workers of one attempt's Ray cluster a token that nobody else has."""
        if action.worker:
            cluster = action.worker.cluster
        elif attempt.crew:
            cluster = cluster_key(action)
        else:
            return {}
        return {"RAY_AUTH_TOKEN": self._secrets.token_for(cluster)}

    def _keepsake(self, action: Action, snapshot: Snapshot | None) -> str | None:
        if self._config.settings.storage is None:  # then there is no copy to restore a head from
            return None
        if action.lease:  # what runs in it ends with the head's Ray
            return None
        return Keepsake(action, self._inputs.rows(action), snapshot).dump()

    def _secret_variables(self, spec: ActionSpec) -> dict[str, str]:
        values = self._secrets.values(spec.secrets.values()) if spec.secrets else {}
        variables = {variable: values[name] for variable, name in spec.secrets.items()}
        if spec.kind:
            variables |= generate_secrets(spec, self._config.settings.kinds)
        return variables


def _worker_of(action: Action) -> WorkerOf | None:
    if action.parent and action.worker:
        return WorkerOf(action.parent, action.worker.address, action.worker.number)
    return None


def sized(spec: ActionSpec, need: Need) -> ActionSpec:
    """Replace `gpu_memory: auto` by the chosen size, in words that a user could have written."""
    if spec.gpu_memory != "auto":
        return spec
    gpus = "all" if need.gpus == ALL_CARDS else need.gpus
    return spec.model_copy(update={"gpu_memory": need.gpu_mib, "gpus": gpus, "gpu_memory_guess": None})


def group_variables(rank: int, size: int, address: str, port: str) -> dict[str, str]:
    """Tell a member its rank and where its group meets, also in the words that torchrun reads."""
    return {
        **dict.fromkeys(("RAYFLEET_GROUP_RANK", "RANK", "PET_NODE_RANK"), str(rank)),
        **dict.fromkeys(("RAYFLEET_GROUP_SIZE", "WORLD_SIZE", "PET_NNODES"), str(size)),
        **dict.fromkeys(("RAYFLEET_GROUP_ADDRESS", "MASTER_ADDR", "PET_MASTER_ADDR"), address),
        **dict.fromkeys(("RAYFLEET_GROUP_PORT", "MASTER_PORT", "PET_MASTER_PORT"), port),
    }
