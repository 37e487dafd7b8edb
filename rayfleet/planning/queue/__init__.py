"""Which waiting request goes next, and why the others wait.

`admission` refuses what could never start. `dispatch` runs the rounds of placement: `order` gives it the
lanes that are worth a try, and `booking` books a ticket whole or not at all. For a ticket that does not
fit, `clearing` finds room that others must leave first, and `starvation` decides when to keep such room
for it. `explain` says what a request waits for.
"""
