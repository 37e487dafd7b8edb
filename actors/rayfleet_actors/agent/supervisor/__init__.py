"""The detached process that outlives the agent, and the files that the two share.

That process runs without site-packages, so it may import only what needs no more than the standard library.
It imports at the top, as an upgrade replaces these files. `supervision`, `watches`, `pulse` and `faults`
are the agent's side.
"""
