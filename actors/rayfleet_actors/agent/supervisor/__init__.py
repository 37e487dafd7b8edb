"""The detached process that outlives the agent, and the files that the two share.

That process runs without site-packages, so all modules here but `supervision`, which is the agent's side,
import only the standard library and each other. They import at the top, as an upgrade replaces these files.
"""
