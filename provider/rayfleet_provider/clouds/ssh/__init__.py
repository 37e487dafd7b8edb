"""`cloud: ssh`: machines that the team owns, which a cluster takes and gives back but never powers off."""

from rayfleet_provider.clouds.ssh.cloud import SshCloud

__all__ = ["SshCloud"]
