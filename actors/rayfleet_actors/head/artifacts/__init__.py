"""The files that the head keeps for actions: code, outputs and logs."""
