"""The paths in a working folder that an action's data take."""

from pathlib import PurePosixPath

from rayfleet.specs.action import ActionSpec
from rayfleet.specs.data import ALL_VISIBLE
from rayfleet_actors.agent.workspace.layout import Reserved
from rayfleet_actors.agent.workspace.patterns import Patterns


def keeps_work(spec: ActionSpec) -> bool:
    """Whether files of its working folder are saved or restored."""
    return bool(spec.outputs or spec.resume_from)


def may_stay_in_volume(spec: ActionSpec) -> bool:
    """Whether it keeps only its notebooks, which a user who has put them in a volume wants to be there."""
    return spec.outputs == [ALL_VISIBLE] and not spec.resume_from


def reserved_by(spec: ActionSpec) -> Reserved:
    # With these every entry would be an output, and the action would not even find its own program.
    outputs = Patterns([pattern for pattern in spec.outputs if pattern not in (".", ALL_VISIBLE)])
    above_inputs = {str(folder) for name in spec.inputs for folder in PurePosixPath(name).parents}
    return Reserved(
        is_taken=lambda path: path in spec.inputs or outputs.matches(path),
        has_taken_below=lambda path: path in above_inputs or outputs.may_match_below(path),
    )
