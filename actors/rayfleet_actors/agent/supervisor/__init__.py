"""The detached process that outlives the agent, and the files that the two share."""
