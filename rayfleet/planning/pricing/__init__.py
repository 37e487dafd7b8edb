"""What can be rented, what it would cost, and how a bill is split.

`market` knows the node types and the limits on them, and `faults` pauses a type whose nodes come broken.
`packing` searches for the cheapest new nodes for some needs, advised by what `outlook` has learnt of run
times. `cost` splits the bill afterwards.
"""
