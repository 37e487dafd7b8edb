"""Pickles functions and arguments for workers.

cloudpickle alone gives each function a private copy of its globals, so a call would never see what the
initializer has loaded. Here they share one namespace, in which the initializer's globals stay the worker's.
"""

import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rayfleet.client.functions.remote import pickling
from rayfleet.client.functions.remote.pickling import AT_THE_WORKER, CallOver
from rayfleet.client.functions.remote.wire import Part
from rayfleet.errors import LimitExceeded
from rayfleet.specs.units import MIB

MOST_BYTES = 2048 * MIB  # of a call, and of a result
_CACHED_FUNCTION = type(functools.cache(len))
# An initializer that only reads such a global has put nothing into it, so each call brings its present value.
_STATELESS = (type(None), int, float, complex, str, bytes, FunctionType, ModuleType, type)


class Packer:
    """Packs the calls of one executor. Threads may share it."""

    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        self.initializer: list[Part] = []
        self._classes: dict[int, type] = {}  # all that were sent, which results may name
        self._workers_globals: set[tuple[str, str]] = set()
        self._workers_classes: set[int] = set()
        if initializer is not None:
            pickler = _CallPickler(set(), set(), is_initializer=True)
            self.initializer = self._parts((initializer, initargs, {}), pickler)
            caches = (name for name, value in pickler.definitions.items() if type(value) is _CACHED_FUNCTION)
            self._workers_globals = pickler.stateful_globals | {("__main__", name) for name in caches}
            self._workers_classes = set(pickler.classes)

    def pack(self, value: object) -> list[Part]:
        return self._parts(value, _CallPickler(self._workers_globals, self._workers_classes))

    def _parts(self, value: object, pickler: "_CallPickler") -> list[Part]:
        try:
            # The two dictionaries are filled while the value is pickled, which is before their own turn.
            parts = pickler.parts_of((value, pickler.classes, pickler.definitions), MOST_BYTES)
        except pickling.TooLarge as error:
            raise LimitExceeded(
                f"The function and its arguments take {error.args[0] // MIB} MiB, and the limit is "
                f"{MOST_BYTES // MIB} MiB. Give large data as the executor's inputs instead."
            ) from None
        self._classes.update(pickler.classes)
        pickling.classes.update(pickler.classes)
        return parts


class _CallPickler(pickling.Pickler):
    def __init__(
        self, workers_globals: set[tuple[str, str]], workers_classes: set[int], is_initializer: bool = False
    ) -> None:
        super().__init__("copied")
        self.classes: dict[int, type] = {}
        self.definitions: dict[str, object] = {}  # the script's functions and classes, by their names there
        self.stateful_globals: set[tuple[str, str]] = set()  # each as its module's name and its own
        self._workers_globals = workers_globals
        self._workers_classes = workers_classes
        self._is_initializer = is_initializer

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._workers_classes:
            return CallOver(AT_THE_WORKER, "class_numbered", id(value)).__reduce__()
        if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":
            self._note_definition(value)
            return _reduce_cached(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            return reduced
        if isinstance(value, type):
            self._note_definition(value)
            self.classes[id(value)] = value
        elif isinstance(value, FunctionType):
            self._note_definition(value)
            return self._in_shared_namespace(value, reduced)
        return reduced

    def _note_definition(self, value: Any) -> None:
        """Have it found by its name in the worker too, so that a call can pickle it again."""
        name = value.__qualname__
        is_the_scripts = vars(sys.modules["__main__"]).get(name) is value
        if is_the_scripts and ("__main__", name) not in self._workers_globals:
            self.definitions[name] = value

    def _in_shared_namespace(self, function: FunctionType, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        module = str(function.__globals__.get("__name__"))
        if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
            return reduced  # generated code, as of a named tuple, has globals of its own
        make, (code, _, *more), (attributes, slots), *rest = reduced
        used = slots["__globals__"]
        if self._is_initializer:
            stateful = [name for name, value in used.items() if not isinstance(value, _STATELESS)]
            self.stateful_globals.update((module, name) for name in [*stateful, *_assigned_globals(code)])
        sent = {name: value for name, value in used.items() if (module, name) not in self._workers_globals}
        namespace = CallOver(AT_THE_WORKER, "namespace", module, function.__globals__.get("__package__"))
        return make, (code, namespace, *more), (attributes, slots | {"__globals__": sent}), *rest


def _reduce_cached(function: Any) -> tuple[Any, ...]:
    """Send a function under `functools.cache` by value. It would go by a name that the worker lacks."""
    cached = CallOver(AT_THE_WORKER, "cache", function.cache_parameters())
    return operator.call, (cached, function.__wrapped__)


def _assigned_globals(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _assigned_globals(constant)
