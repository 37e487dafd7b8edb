"""Which cards of which ready node an action gets, and how much of them.

`room` says whether a need fits on one node. `ledger` records what is booked or promised on every node.
`board` mirrors the ledger as arrays, so that a policy (`waste`, or one of `policies`) can weigh all the
nodes at once. `sizing` chooses the size of a slice for `gpu_memory: auto`.
"""
