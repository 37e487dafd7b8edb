"""`python -m rayfleet_actors.backup` packs what the head keeps into one archive.

Other releases call it by this name, so it stays here.
"""

from rayfleet_actors.head.store.backup import main

if __name__ == "__main__":
    main()
