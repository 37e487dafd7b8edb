"""The models of what users write: actions, services and cluster files."""
