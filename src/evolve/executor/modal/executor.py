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
from evolve.executor.modal import upload
from evolve.executor.modal.upload import Upload
from evolve.executor.pool import WorkerConnection, WorkerPool
from evolve.executor.process import HIDDEN_GPUS, explain_denial
from evolve.executor.worker.protocol import ResourceLimits, Start
from evolve.program import Evaluation, Job

if TYPE_CHECKING:
    from evolve.executor.modal.fleet import Fleet

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HOW_TO_SIGN_IN = "Run `modal setup`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
_KINDS = (
    ("token_id", "token_secret"),
    ("access_token",),
    ("oidc_token_file", "oidc_trust_id"),
    ("oauth_refresh_token", "oauth_client_id", "oauth_jwt_key"),
)


def has_credentials() -> bool:
    """Whether the variables, or the profile in use, hold credentials. They may still be refused."""
    profile = _profile()
    return any(all(os.environ.get(f"MODAL_{key.upper()}", profile.get(key)) for key in kind) for kind in _KINDS)


def _profile() -> dict[str, Any]:
    try:
        content = Path(os.environ.get("MODAL_CONFIG_PATH") or os.path.expanduser("~/.modal.toml")).read_bytes()
        tables = tomllib.loads(content.decode(json.detect_encoding(content)))
    except (OSError, ValueError):
        return {}
    profiles = {name: table for name, table in tables.items() if isinstance(table, dict)}
    active = next((name for name, table in profiles.items() if table.get("active") is True), "default")
    return profiles.get(os.environ.get("MODAL_PROFILE") or active, {})


_Self = TypeVar("_Self", bound="ModalExecutor")
_LIMITS = ResourceLimits(sample_seconds=0.1)
"""Each sample is billed, and Modal's own limit on memory holds between two."""


class ModalExecutor(WorkerPool):
    """`gpu` is what each sandbox gets, such as `A10G`. `image` is a registry's tag to build on."""

    sandbox_seconds = 0.0
    """The lives of all its sandboxes added up, once the executor is left."""
    _fleet: "Fleet | None" = None

    def __init__(self, gpu: str | None = None, image: str | None = None) -> None:
        self.gpu = gpu
        self.image = image

    @property
    def size(self) -> int:
        return self.settings.workers

    async def __aenter__(self: _Self) -> _Self:
        if not has_credentials():
            raise SandboxError(f"No Modal credentials were found. {HOW_TO_SIGN_IN}")
        return await super().__aenter__()

    async def __aexit__(self, *exception: object) -> None:
        leaving = asyncio.create_task(self._leave())
        try:
            await asyncio.shield(leaving)
        except asyncio.CancelledError:
            await leaving
            raise

    async def prepare(self) -> None:
        self._upload = await asyncio.to_thread(Upload, self.project, self.settings)
        fleet = await asyncio.to_thread(import_module, "evolve.executor.modal.fleet")
        self._fleet = fleet.Fleet(self.settings, self.gpu)
        await self._fleet.prepare(self.image, self._upload)

    async def connect(self, slot: int) -> tuple[WorkerConnection, Start]:
        assert self._fleet is not None
        return await self._fleet.add(), self.first_message(
            level="container",
            root=upload.remote(self.project.snapshot.root),
            folder=upload.WORK,
            project=upload.PROJECT,
            home=upload.HOME,
            # The view is empty when Python starts, and Python drops a site path that does not exist.
            import_paths=self._upload.import_paths + self._upload.site_paths,
            gpu=bool(self.gpu),
            limits=_LIMITS,
        )

    async def run(self, job: Job) -> Evaluation:
        evaluation = await super().run(job)
        if evaluation.error is not None and (remedy := self._remedy(evaluation)):
            return replace(evaluation, error=f"{evaluation.error}\n{remedy}")
        return evaluation

    def _remedy(self, evaluation: Evaluation) -> str | None:
        if "ModuleNotFoundError: " in (evaluation.error or ""):
            return "Modal's image holds the packages that the project imports. Add others to `extra_packages`."
        remedy = explain_denial(evaluation, self.project, replace(self.settings, gpus=(self.gpu,) if self.gpu else ()))
        return "The sandbox has no GPU. Set `modal_gpu` to get one." if remedy == HIDDEN_GPUS else remedy

    async def _leave(self) -> None:
        try:
            await super().__aexit__()
        finally:
            if self._fleet:
                await self._fleet.end()
                self.sandbox_seconds = self._fleet.seconds
