"""Python imports this as it starts, since rayfleet has put its folder on PYTHONPATH.

Any Python that an action starts reads it, so it must be valid in Python 2 as well.
"""

import os
import sys

if sys.version_info >= (3, 6):  # noqa: UP036
    __import__("_rayfleet_imports").watch()
    if "RAYFLEET_LEASE_FILE" in os.environ:
        __import__("_rayfleet_lease").join()

# Without rayfleet's folder, `$PYTHONPATH:src` would have had an empty entry, which means the current folder.
# Scripts rely on that unawares. It comes last, so that it hides nothing from one that does not.
if "RAYFLEET_PYTHONPATH_WAS_EMPTY" in os.environ and os.pathsep in os.environ.get("PYTHONPATH", ""):
    sys.path.append(os.curdir)

# This file hides the environment's own sitecustomize, so import that one in its place.
_folder = os.path.dirname(__file__)
_position = sys.path.index(_folder)
_this_module = sys.modules.pop(__name__)
del sys.path[_position]
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:  # it exists, and an import of its own failed
        raise
finally:
    sys.path.insert(_position, _folder)
    sys.modules.setdefault(__name__, _this_module)
