"""The launcher of actions with an image. It is imported only on a node that runs one."""
