"""Turns what a user wrote into what the scheduler takes, as only this machine can read its files."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from rayfleet.client.code_paths import check_in_code, check_without_code, relative_to_code, warn_of_own_paths
from rayfleet.client.environment import complete_env
from rayfleet.client.inputs import local_path, named_inputs
from rayfleet.client.older_heads import WITH_TERMINALS, require_head_for
from rayfleet.client.session import Session
from rayfleet.client.transfers import OnTransfer
from rayfleet.errors import Conflict, InvalidInput, LimitExceeded
from rayfleet.protocol.views import DryRunView
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs.cautions import Caution, cautions
from rayfleet.specs.spelling import is_remote, respelt

if TYPE_CHECKING:
    from rayfleet.client.local_inputs import LocalInputs

Actions = list[dict[str, Any]]
TreeSizes = dict[str, int]  # the bytes of each local input, by its tree's id
_Answer = TypeVar("_Answer")

_ANY_CODE = f"sha256:{'0' * 64}"
_ID_LETTERS = "abcdefghjkmnpqrstuvwxyz"
_ID_SIGNS = _ID_LETTERS + "123456789"


def submit(
    session: Session, path: str, specs: Iterable[Mapping[str, Any]], progress: OnTransfer | None = None
) -> list[str]:
    draft = Draft(session, specs, with_ids=True, progress=progress)
    actions = draft.upload(check=partial(plan, session))
    if not actions:
        return []
    return list(session.json("POST", path, {"actions": actions, "submitter": submitter()})["ids"])


def plan(session: Session, actions: Actions, tree_sizes: TreeSizes) -> DryRunView:
    unsent = {"tree_sizes": tree_sizes} if tree_sizes else {}  # an older head would refuse the field
    view: DryRunView = session.json("POST", "/v1/dry-run", {"actions": actions, **unsent})
    return view


def submitter() -> dict[str, str]:
    """Give the folder and the PATH from which the user submits. They serve only a cluster on this machine."""
    if sys.platform != "linux":
        return {}
    folder = None
    with suppress(OSError):  # it may have been deleted
        folder = os.getcwd()
    given = {"folder": folder, "path": os.environ.get("PATH")}
    return {name: text for name, text in given.items() if text and text.isprintable()}  # JSON is Unicode


class Draft:
    """Actions with their `requirements` files read, `env` filled in, and local inputs listed.

    Nothing is sent until `upload`. With an id chosen here, a request that is repeated is still one action.
    The `changes` of a restart are only part of an action, so their paths cannot be checked.
    """

    def __init__(
        self,
        session: Session,
        specs: Iterable[Any],
        *,
        with_ids: bool,
        progress: OnTransfer | None = None,
        form: Literal["actions", "service", "changes"] = "actions",
    ) -> None:
        if isinstance(specs, Mapping | str) or not isinstance(specs, Iterable):
            raise InvalidInput("Give a list of actions, each a dict of its fields.")
        self._session = session
        self._progress = progress
        self._is_whole = form != "changes"
        self._actions = [_fields(spec) for spec in specs]
        self._inputs: LocalInputs | None = None
        count = len(self._actions)
        if count > MOST_BATCH:
            raise LimitExceeded(f"A batch takes at most {MOST_BATCH} actions, not {count}; split it.")
        head_knows_python = cache(partial(_knows_python, session))
        for fields in self._actions:
            if fields.get("requirements"):
                _complete_requirements(fields, head_knows_python)
            _complete(fields, with_ids, is_service=form == "service")
        require_head_for(session, self._actions)
        cloud = cache(lambda: str(session.json("GET", "/v1/cluster")["cloud"]))
        for index, fields in enumerate(self._actions):
            warn_of_own_paths(fields, cloud)
            if self._is_whole and not fields.get("code"):
                check_without_code(fields, cloud)
            self._list_inputs(fields, at=(index,) if count > 1 else ())

    def preview(self, ask: Callable[[Actions, TreeSizes], _Answer]) -> _Answer:
        """Put a question to the cluster about the actions as they will be once their files are uploaded."""
        if self._inputs:
            with suppress(Conflict):  # only an input's content can show that a reused id is the same action
                return self._ask(ask, self._inputs.stand_ins())
        return self.exact_preview(ask)

    def exact_preview(self, ask: Callable[[Actions, TreeSizes], _Answer]) -> _Answer:
        """As `preview`, for an answer that depends on the inputs' content. So they have to be read."""
        return self._ask(ask, self._inputs.identify() if self._inputs else {})

    def upload(self, check: Callable[[Actions, TreeSizes], object]) -> Actions:
        """Send the files, and give the actions that name them. `check` comes before any long upload."""
        if self._inputs is None:
            return self._filled(self._codes(self._session, partial(self._check_unpacked, check)), {})
        self.preview(check)
        with self._inputs.sent(self._session) as trees:
            return self._filled(self._codes(self._session), trees)

    def _check_unpacked(self, check: Callable[[Actions, TreeSizes], object]) -> None:
        """Find mistakes before large code is even packed."""
        with suppress(Conflict):  # only the code's content can show that a reused id is the same action
            check(self._filled(defaultdict(lambda: _ANY_CODE), {}), {})

    def _ask(self, ask: Callable[[Actions, TreeSizes], _Answer], trees: Mapping[Path, str]) -> _Answer:
        sizes = self._inputs.sizes(trees) if self._inputs else {}
        return ask(self._filled(self._codes(None), trees), sizes)

    def _list_inputs(self, fields: dict[str, Any], at: tuple[int, ...]) -> None:
        for name, path in _local_inputs(fields).items():
            from rayfleet.client.local_inputs import LocalInputs

            self._inputs = self._inputs or LocalInputs(self._progress)
            try:
                self._inputs.add(path)
            except InvalidInput as error:
                from rayfleet.specs.fields import InvalidFields

                raise InvalidFields([((*at, "inputs", str(name)), str(error))]) from None

    def _codes(
        self, session: Session | None, before_long_upload: Callable[[], None] | None = None
    ) -> dict[Path, str]:
        """Give the digest of each local `code`. With a session, it is uploaded too."""
        by_folder: dict[Path, Actions] = {}
        for fields in self._actions:
            if folder := _local(fields.get("code")):
                by_folder.setdefault(folder, []).append(fields)
        if not by_folder:
            return {}
        from rayfleet.client.code import send_code

        return {
            folder: send_code(
                session, folder, partial(self._check_paths, actions, folder), before_long_upload
            )
            for folder, actions in by_folder.items()
        }

    def _check_paths(self, actions: Actions, folder: Path, sent: set[str]) -> None:
        if self._is_whole:
            for fields in actions:
                check_in_code(fields, folder, sent)

    def _filled(self, codes: Mapping[Path, str], trees: Mapping[Path, str]) -> Actions:
        actions = [dict(fields) for fields in self._actions]
        for fields in actions:
            if code := _local(fields.get("code")):
                fields["code"] = codes[code]
            if paths := _local_inputs(fields):
                stored = {name: f"tree:{trees[path]}" for name, path in paths.items()}
                fields["inputs"] = fields["inputs"] | stored
        return actions


def _complete(fields: dict[str, Any], with_id: bool, is_service: bool) -> None:
    if "inputs" in fields:
        fields["inputs"] = named_inputs(fields["inputs"], Path())
    complete_env(fields, is_service)
    if hasattr(fields.get("after"), "id"):
        fields["after"] = [fields["after"]]
    if with_id and fields.get("id") is None:
        fields["id"] = _new_id()
    for caution in cautions(fields, is_service):
        warnings.warn(caution, Caution, stacklevel=1)


def _knows_python(session: Session) -> bool:
    return (session.json("GET", "/v1/cluster").get("protocol") or 1) >= WITH_TERMINALS


def _complete_requirements(fields: dict[str, Any], head_knows_python: Callable[[], bool]) -> None:
    from rayfleet.client.projects import follow_project
    from rayfleet.client.requirements import inline_requirements, projects_in

    code = _local(fields.get("code"))
    code_is_remote = bool(fields.get("code")) and code is None
    given = fields["requirements"]
    fields["requirements"] = inline_requirements(given, code, code_is_remote)
    for project in projects_in(given, code):
        follow_project(fields, project, code, head_knows_python)
    if code and isinstance(fields["requirements"], list):
        relative_to_code(fields, code)


def _local_inputs(fields: dict[str, Any]) -> dict[str, Path]:
    inputs = fields.get("inputs")
    if not isinstance(inputs, dict):
        return {}
    return {name: path for name, source in inputs.items() if (path := local_path(source))}


def _fields(spec: Any) -> dict[str, Any]:
    spec = spec.dump() if hasattr(spec, "dump") else spec
    if not isinstance(spec, Mapping):
        raise InvalidInput(f"An action is a dict of its fields, not {spec!r:.60}.")
    return respelt(spec)


def _local(code: object) -> Path | None:
    if isinstance(code, os.PathLike) or (isinstance(code, str) and code and not is_remote(code)):
        return Path(os.path.expanduser(code))
    return None


def _new_id() -> str:
    """Make a random id. A letter comes first, so that YAML never reads it as a number."""
    first, *rest = os.urandom(12)
    return _ID_LETTERS[first % len(_ID_LETTERS)] + "".join(_ID_SIGNS[byte % len(_ID_SIGNS)] for byte in rest)
