"""The `python` field: the version of Python that an action runs on."""

from rayfleet.specs.fields import Text

PythonVersion = Text
