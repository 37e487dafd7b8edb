"""The planner, which decides where actions run and which nodes are rented.

Everything here is pure and deterministic: there is no Ray, no I/O and no clock, and time is an argument.
The scheduler and `rayfleet simulate` drive the same `planner.Planner`. They tell it what has changed, and
then ask two questions: `place` (what starts now, and on which cards?) and `purchase` (which nodes are
claimed, and which are given back?).

The modules stand in layers, and each imports only from those below it:

    simulation          drives a Planner with no cluster
    planner             the one object that callers talk to
    queue, purchase     the decisions: who goes next, and what is rented
    state               all that is known, which those two share
    lanes, pricing      the waiting requests; what can be rented, and at what price
    placement           the ready nodes, and the choice of cards on them
    needs, model        the values that come in and go out
    steps               long work that pauses often

`replicas`, the autoscaler of services, stands apart from all of these.
"""
