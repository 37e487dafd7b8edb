"""`python -m rayfleet_actors.scheduler.kubernetes.teardown` removes a cluster's work from Kubernetes.

Other releases call it by this name, so it stays here.
"""

from rayfleet_actors.head.pools.kubernetes.teardown import main

if __name__ == "__main__":
    main()
