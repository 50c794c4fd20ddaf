"""The executor that keeps one warm worker in each of a pool of Modal Sandboxes."""

import asyncio
import json
import os
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from evolve.errors import SandboxError
from evolve.executor.denials import HIDDEN_GPUS, explain_denial
from evolve.executor.modal import upload
from evolve.executor.modal.upload import Upload
from evolve.executor.pool import WorkerConnection, WorkerPool
from evolve.executor.worker.protocol import ResourceLimits, Start
from evolve.program import Evaluation, Job

if TYPE_CHECKING:
    from evolve.executor.modal.fleet import Fleet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HOW_TO_SIGN_IN = "Run `modal setup`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
_CREDENTIAL_KEYS = (
    ("token_id", "token_secret"),
    ("access_token",),
    ("oidc_token_file", "oidc_trust_id"),
    ("oauth_refresh_token", "oauth_client_id", "oauth_jwt_key"),
)

_Self = TypeVar("_Self", bound="ModalExecutor")
_LIMITS = ResourceLimits(sample_seconds=0.1)
"""Sampling uses billed time, so it is rare. Modal enforces its own memory limit between samples."""


def has_credentials() -> bool:
    """Return whether the environment or the active profile holds Modal credentials. Modal may still refuse them."""
    profile = _read_profile()
    return any(
        all(os.environ.get(f"MODAL_{key.upper()}", profile.get(key)) for key in kind) for kind in _CREDENTIAL_KEYS
    )


def _read_profile() -> dict[str, Any]:
    """Return the active profile in Modal's configuration file, or an empty dict."""
    try:
        content = Path(os.environ.get("MODAL_CONFIG_PATH") or os.path.expanduser("~/.modal.toml")).read_bytes()
        tables = tomllib.loads(content.decode(json.detect_encoding(content)))
    except (OSError, ValueError):
        return {}
    profiles = {name: table for name, table in tables.items() if isinstance(table, dict)}
    active = next((name for name, table in profiles.items() if table.get("active") is True), "default")
    return profiles.get(os.environ.get("MODAL_PROFILE") or active, {})


class ModalExecutor(WorkerPool):
    """An executor that runs candidates in Modal Sandboxes.

    `gpu` is what each sandbox gets, such as `A10G`. `image` is a registry's tag to build on.
    """

    sandbox_seconds = 0.0
    """The total lifetime of its sandboxes. It is set when the executor is left."""
    _fleet: "Fleet | None" = None

    def __init__(self, gpu: str | None = None, image: str | None = None) -> None:
        self.gpu = gpu
        self.image = image

    @property
    def size(self) -> int:
        """The largest number of sandboxes that run at once."""
        return self.settings.workers

    async def __aenter__(self: _Self) -> _Self:
        if not has_credentials():
            raise SandboxError(f"No Modal credentials were found. {HOW_TO_SIGN_IN}")
        return await super().__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        leaving = asyncio.create_task(self._shut_down())
        try:
            await asyncio.shield(leaving)
        except asyncio.CancelledError:
            await leaving
            raise

    async def prepare(self) -> None:
        """Collect the files to upload, and build the image."""
        self._upload = await asyncio.to_thread(Upload, self.project, self.settings)
        fleet = await asyncio.to_thread(import_module, "evolve.executor.modal.fleet")
        self._fleet = fleet.Fleet(self.settings, self.gpu)
        await self._fleet.prepare(self.image, self._upload)

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        """Start a sandbox with a worker, and return its connection and its first message."""
        assert self._fleet is not None
        return await self._fleet.add(), self.build_first_message(
            level="container",
            root=upload.to_image_path(self.project.snapshot.root),
            folder=upload.WORK,
            project=upload.PROJECT,
            home=upload.HOME,
            # The view is empty when Python starts, and Python drops a site path that does not exist.
            import_paths=self._upload.import_paths + self._upload.site_paths,
            gpu=bool(self.gpu),
            limits=_LIMITS,
        )

    async def run(self, job: Job) -> Evaluation:
        """Score a job, and add advice to its error if the sandbox seems to be the cause."""
        evaluation = await super().run(job)
        if evaluation.error is not None and (remedy := self._explain_failure(evaluation)):
            return replace(evaluation, error=f"{evaluation.error}\n{remedy}")
        return evaluation

    def _explain_failure(self, evaluation: Evaluation) -> str | None:
        """Return advice if the image or the sandbox seems to have caused this failure."""
        if "ModuleNotFoundError: " in (evaluation.error or ""):
            return "Modal's image holds the packages that the project imports. Add others to `extra_packages`."
        remedy = explain_denial(evaluation, self.project, replace(self.settings, gpus=(self.gpu,) if self.gpu else ()))
        return "The sandbox has no GPU. Set `modal_gpu` to get one." if remedy == HIDDEN_GPUS else remedy

    async def _shut_down(self) -> None:
        """End all workers and sandboxes, and record their total lifetime."""
        try:
            await super().__aexit__()
        finally:
            if self._fleet:
                await self._fleet.end()
                self.sandbox_seconds = self._fleet.seconds
