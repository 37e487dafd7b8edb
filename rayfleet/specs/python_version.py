"""The `python` field: the versions of Python that an action may run on."""

from typing import Annotated

from pydantic import AfterValidator

from rayfleet.specs.fields import Text
from rayfleet.specs.python_ranges import check_python

PythonVersion = Annotated[Text, AfterValidator(check_python)]
