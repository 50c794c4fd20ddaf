"""The executor that runs candidates in a SWE-ReX deployment.

driver    starts the deployment, and carries messages to it and back
host      in the deployment: the warm workers, behind two folders of messages
"""

import os
from collections.abc import Mapping
from typing import Any

from evolve import errors
from evolve.errors import InvalidConfigError
from evolve.executor.remote.executor import RemoteExecutor

__all__ = ["SWEReXExecutor"]

_DEPLOYMENTS = ("docker", "remote", "modal", "fargate", "daytona", "local")


class SWEReXExecutor(RemoteExecutor):
    """An executor that runs all its workers in one SWE-ReX deployment.

    Args:
        deployment_type: One of `docker`, `remote`, `modal`, `fargate`, `daytona` and `local`.
        python: The interpreter in the deployment. The default is `python3`, or this one in a local deployment.
        disposable: Whether a remote server is alone in its container, so that the container may be the only
            sandbox. This is always true of the containers that SWE-ReX starts.
        **deployment_options: The options of SWE-ReX's configuration for this type of deployment.

    Raises:
        InvalidConfigError: An option is unknown or invalid, or SWE-ReX is not installed.
    """

    name = "SWE-ReX"
    driver = "evolve.executor.swerex.driver"
    start_seconds = 1800
    remedy = "Check `executor_config`, and that this machine can start or reach that deployment."

    def __init__(
        self,
        deployment_type: str = "docker",
        *,
        python: str | None = None,
        disposable: bool = False,
        **deployment_options: Any,
    ) -> None:
        kind = deployment_options.pop("type", deployment_type)
        if deployment_type not in ("docker", kind):
            raise InvalidConfigError("SWE-ReX's `type` and `deployment_type` disagree. Give one of them.")
        if kind not in _DEPLOYMENTS:
            raise InvalidConfigError(f"SWE-ReX's `deployment_type` is {kind!r}. Use one of {', '.join(_DEPLOYMENTS)}.")
        if not isinstance(python, str | None):
            raise InvalidConfigError("SWE-ReX's `python` must be the name or path of an interpreter.")
        if not isinstance(disposable, bool) or (disposable and kind == "local"):
            raise InvalidConfigError("SWE-ReX's `disposable` must be true or false, and a local deployment never is.")
        errors.require_extra("swerex", "The executor `swerex`", "swerex", "aiohttp")
        build_deployment_config(kind, deployment_options)
        disposable = disposable or kind not in ("local", "remote")
        self.options = {"type": kind, "python": python, "disposable": disposable, "deployment": deployment_options}
        self.secrets = tuple(str(deployment_options.get(name, "")) for name in ("auth_token", "api_key"))

    def build_driver_environment(self) -> Mapping[str, str]:
        """Return all of this process's environment variables, for the driver."""
        return dict(os.environ)  # Docker and the clouds find their credentials there. It is not sent on.


def build_deployment_config(kind: str, options: Mapping[str, Any]) -> Any:
    """Return SWE-ReX's configuration for a deployment. Errors name options, and never show their values."""
    from pydantic import ValidationError  # The host imports this package where neither is installed.
    from swerex.deployment import config

    model = getattr(config, f"{kind.capitalize()}DeploymentConfig")
    known = [name for name in model.model_fields if name != "type"]
    if unknown := sorted(set(options) - set(known)):
        raise InvalidConfigError(
            f"SWE-ReX's {kind} deployment has no option `{unknown[0]}`. It takes: {', '.join([*known, 'python'])}."
        )
    try:
        return model(**options)
    except ValidationError as error:
        problems = (f"`{'.'.join(map(str, each['loc'])) or 'options'}`: {each['msg']}" for each in error.errors())
        raise InvalidConfigError(f"SWE-ReX's {kind} deployment cannot be made. {'. '.join(problems)}.") from None
