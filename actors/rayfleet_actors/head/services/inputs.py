"""A service's stored inputs, such as a model's weights."""

from rayfleet.errors import NotFound
from rayfleet.specs.data import SNAPSHOT_INPUT, UPLOADED_INPUT, source_actions
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.service import ServiceSpec
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store.naming import own_first
from rayfleet_actors.head.store.references import References


def trees_of(spec: ServiceSpec) -> dict[str, str]:
    """Give the tree of each input that is one."""
    matches = {
        name: UPLOADED_INPUT.fullmatch(source) or SNAPSHOT_INPUT.fullmatch(source)
        for name, source in spec.inputs.items()
    }
    return {name: match[1] for name, match in matches.items() if match}


def pinned(spec: ServiceSpec, scheduler: Scheduler, user: str | None) -> ServiceSpec:
    """Replace each `action:` input by its outputs as they are now.

    So all replicas get the same files, and the service outlives that action.
    """
    snapshots = {
        name: f"snapshot:{_outputs_of(own_first(scheduler.store, action, user), name, scheduler)}"
        for name, action in source_actions(spec.inputs).items()
    }
    return spec.model_copy(update={"inputs": spec.inputs | snapshots}) if snapshots else spec


def _outputs_of(reference: str, name: str, scheduler: Scheduler) -> str:
    try:
        action = scheduler.action(reference)["id"]
    except NotFound:
        raise _bad_input(name, f"there is no action {reference!r}; `rayfleet ps -a` lists them") from None
    snapshot = References(scheduler.store).snapshot(action)
    if snapshot is None:
        raise _bad_input(
            name, f"{action} has no saved outputs; deploy once `rayfleet show {action}` has some"
        )
    return snapshot.tree


def check_stored(spec: ServiceSpec, scheduler: Scheduler) -> None:
    references = References(scheduler.store)
    for name, tree in trees_of(spec).items():
        if references.tree_size(tree) is None:
            raise _bad_input(name, "that data is not on the head; deploy with the SDK or CLI")


def _bad_input(name: str, problem: str) -> InvalidFields:
    return InvalidFields([(("inputs", name), problem)])
