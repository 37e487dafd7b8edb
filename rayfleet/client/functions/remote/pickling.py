"""Turns values into the parts of a message, and back. It adds to cloudpickle what both ends need."""

import enum
import functools
import importlib
import io
import marshal
import operator
import pickle
import sys
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any, Literal

import cloudpickle  # type: ignore[import-untyped]

from .wire import Part

Buffers = Literal["inside", "copied", "borrowed"]

AT_THE_CLIENT = "rayfleet.client.functions.remote.pickling"
AT_THE_WORKER = "_rayfleet_worker.pickling"
_APART_BYTES = 2**16  # a buffer of this size, such as an array's, is a part of its own

# The classes that the client has sent by value, by their `id` there. Each end has its own side of them.
classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_sent_classes: dict[int, tuple[int, type]] = {}  # at a worker, by their `id` here
_namespaces: dict[str, dict[str, Any]] = {}


class TooLarge(Exception):
    """Its one argument is the size in bytes."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value. Large buffers stay in the pickle, or are parts of their own: copied, or borrowed.

    A borrowed one must not change until it is sent.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._file = io.BytesIO()
        self._buffers: list[Part] = []
        # A bound method would make a cycle, which would keep the value until the next collection.
        set_apart = functools.partial(_set_apart, self._buffers, buffers)
        super().__init__(self._file, protocol=5, buffer_callback=set_apart)

    def parts_of(self, value: object, most_bytes: int) -> list[Part]:
        self.dump(value)
        parts = [self._file.getvalue(), *self._buffers]
        if (size := sum(map(len, parts))) > most_bytes:
            raise TooLarge(size)
        return parts

    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # cloudpickle would drop the name of its file, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            _keep_slots(value, reduced[1])
        return reduced


def _keep_slots(original: type, arguments: tuple[Any, ...]) -> None:
    """Have a class's copy made with its slots, or the original could not take the copy's instances back."""
    if "__slots__" in vars(original) and not issubclass(original, enum.Enum):
        for members in (each for each in arguments if isinstance(each, dict)):
            members["__slots__"] = vars(original)["__slots__"]


def _set_apart(parts: list[Part], buffers: Buffers, buffer: pickle.PickleBuffer) -> bool:
    """Say whether a buffer stays in the pickle."""
    raw = buffer.raw()
    if buffers == "inside" or len(raw) < _APART_BYTES:
        return True
    parts.append(raw if buffers == "borrowed" else bytes(raw))
    return False


def load(parts: Sequence[Part]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class CallOver:
    """Is unpickled as the result of one of this module's functions, at the end where it has that name."""

    def __init__(self, module: str, function: str, *arguments: object) -> None:
        self._reduced = operator.methodcaller(function, *arguments), (_Module(module),)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)


def class_numbered(number: int) -> type:
    return classes[number]


def namespace(name: str, package: str | None) -> dict[str, Any]:
    """Give the globals that all functions share which the client has sent by value from one module."""
    if name not in _namespaces:
        _namespaces[name] = _real_main(package) if name == "__main__" else {"__name__": name}
        _namespaces[name]["__package__"] = package
    return _namespaces[name]


def _real_main(package: str | None) -> dict[str, Any]:
    """Give the globals in which pickle looks a script's functions and classes up."""
    main = sys.modules["__main__"]
    # With such a name, a process that a library spawns does not try to run the client's `__file__`.
    main.__spec__ = ModuleSpec(f"{package}.__main__" if package else "__main__", None)
    return vars(main)


def cache(parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)


def load_from_client(parts: Sequence[Part]) -> tuple[Any, list[str]]:
    """Give the value, and the names of the script's functions and classes that came with it."""
    value, new_classes, definitions = load(parts)
    vars(sys.modules["__main__"]).update(definitions)
    for number, sent_class in new_classes.items():
        classes[number] = sent_class
        _sent_classes[id(sent_class)] = number, sent_class
    return value, list(definitions)


class ResultPickler(Pickler):
    """Names the client's own classes. Sent by value, their methods would replace those of the originals."""

    def reducer_override(self, value: object) -> Any:
        if known := _sent_classes.get(id(value)):
            return CallOver(AT_THE_CLIENT, "class_numbered", known[0]).__reduce__()
        return super().reducer_override(value)
