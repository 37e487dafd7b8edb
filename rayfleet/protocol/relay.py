"""What an action, its node's agent and the head agree on, when the action calls the API."""

# An attempt's token starts with this. One without it is an older agent's: it was not masked in the log, so
# it only reports progress. Little output ends with this sign, so masking holds next to nothing back.
TOKEN_MARK = "~"
# Carries a token of the API that is to count instead of the action's user.
OWN_TOKEN_HEADER = "rayfleet-token"
