"""What runs in a worker. The client sends it as text, so both ends always have the same release.

A worker may have no rayfleet, or another one. So these modules import only the standard library,
cloudpickle, which is sent too, and each other, by relative names.
"""
