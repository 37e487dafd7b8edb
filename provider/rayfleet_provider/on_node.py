"""`python -m rayfleet_provider.on_node` runs one of the provider's commands on a node.

Other releases call it by this name, so it stays here.
"""

import sys

from rayfleet_provider.node.commands import main

if __name__ == "__main__":
    main(*sys.argv[1:])
