"""Which nodes to rent, to replace and to give back.

`cover` plans a place on a coming or a new node for each waiting request, and `claims` turns that plan
into claims to make and to withdraw. `shrink` gives back empty nodes, and empties those whose actions can
move. `replacement` rents cheaper nodes for such actions where they have nowhere to move to.
"""
