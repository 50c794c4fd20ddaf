"""The process that holds the connection to Ray."""

import os
import secrets
import socket
from pathlib import Path
from typing import Any

from evolve.errors import SandboxError
from evolve.executor.ray import RayExecutor
from evolve.executor.remote import protocol
from evolve.executor.remote.protocol import CoordinatorConnection, RemoteRun

_CONNECT_SECONDS = 15


async def drive(coordinator: CoordinatorConnection) -> None:
    """Join or start the cluster, and answer the coordinator's jobs until it disconnects."""
    remote_run = coordinator.remote_run
    address = remote_run.options["address"]
    home = {} if address else {"HOME": os.path.expanduser("~")}
    options = _prepare_to_join(address) if address else _prepare_local_cluster(remote_run, coordinator.scratch)

    # Ray reads its variables at import.
    import ray

    from evolve.executor.ray.pool import ActorPool

    try:
        try:
            ray.init(log_to_driver=False, **options)
        except Exception as error:
            if address:
                raise SandboxError(f"Ray at {address} cannot be joined: {error}\n{RayExecutor.remedy}") from error
            raise SandboxError(f"Ray could not be started on this machine: {error}") from error
        await protocol.serve(ActorPool(remote_run, home), coordinator.requests(), coordinator.send)
    finally:
        ray.shutdown()


def _prepare_to_join(address: str) -> dict[str, Any]:
    """Check that the cluster can be reached, and return the options for `ray.init`."""
    if address != "auto":  # Ray itself would try a closed port for many minutes.
        host, _, port = address.removeprefix("ray://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except OSError as error:
            raise SandboxError(f"Ray at {address} cannot be reached: {error}.\n{RayExecutor.remedy}") from error
    return {"address": address}


def _prepare_local_cluster(remote_run: RemoteRun, scratch: Path) -> dict[str, Any]:
    """Set the variables for a private Ray on this machine, and return the options for `ray.init`."""
    remote_run.settings.notify("Starting Ray on this machine")
    # Without this file in its home, Ray asks the metadata addresses of three clouds where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(scratch), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Ray runs code for whoever connects, which with `network` could be a candidate.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    settings = remote_run.settings
    cpus_per_worker = settings.cpus or 1
    if settings.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus)
    return {
        "address": "local",
        "num_cpus": settings.workers * cpus_per_worker,
        "num_gpus": len(settings.gpus),
        "include_dashboard": False,
        "_temp_dir": str(scratch),
    }


if __name__ == "__main__":
    CoordinatorConnection().drive(drive)
