"""`python -m rayfleet_actors.start` starts the scheduler on a head.

Other releases call it by this name, so it stays here.
"""

from rayfleet_actors.ray.start import main

if __name__ == "__main__":
    main()
