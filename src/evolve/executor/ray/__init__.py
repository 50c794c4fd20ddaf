"""The executor that runs candidates on a Ray cluster.

driver    joins or starts the cluster
pool      in the driver: actors on demand, and jobs for those that have been placed
actor     on a node: one worker, in the local sandbox
"""

import os
from collections.abc import Mapping

from evolve import errors
from evolve.errors import InvalidConfigError
from evolve.executor.environment import build_keyless_environment
from evolve.executor.remote.executor import RemoteExecutor

__all__ = ["RayExecutor"]


class RayExecutor(RemoteExecutor):
    """An executor that runs candidates on a Ray cluster.

    Args:
        address: The cluster to join, as `host:port`, `ray://host:port` or `auto`. By default, Ray is started here.

    Raises:
        InvalidConfigError: The address is malformed, or Ray is not installed.
    """

    name = "Ray"
    driver = "evolve.executor.ray.driver"
    start_seconds = 120
    remedy = "Check `ray_address`, and that `ray status` reaches the cluster from this machine."

    def __init__(self, address: str | None = None) -> None:
        if address is not None and not _is_address(address):
            raise InvalidConfigError(
                f'Ray\'s `address` is {address!r}. Write it as "host:6379", "ray://host:10001" or "auto".'
            )
        errors.require_extra("ray", "The executor `ray`", "ray")
        self.options = {"address": address}
        self.secrets = (os.environ.get("RAY_AUTH_TOKEN", ""),)

    def build_driver_environment(self) -> Mapping[str, str]:
        """Return the driver's environment variables: Ray's own, and those that workers need."""
        # A local Ray's processes inherit these.
        return build_keyless_environment() | {
            name: value for name, value in os.environ.items() if name.startswith("RAY_")
        }


def _is_address(address: object) -> bool:
    if not isinstance(address, str):
        return False
    host, _, port = address.removeprefix("ray://").rpartition(":")
    return address == "auto" or (bool(host) and "/" not in host and port.isdecimal() and int(port) < 1 << 16)
