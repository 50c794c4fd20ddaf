"""Builds the Modal image. The layers that change least often come first, so that Modal can reuse them."""

import asyncio
import shlex
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import modal
from modal.exception import Error, ImageBuildError

from evolve.errors import ExecutionError
from evolve.executor.base import SandboxSettings
from evolve.executor.environment import WHEELS_ONLY
from evolve.executor.modal import upload as places
from evolve.executor.modal.dependencies import EVOLVE
from evolve.executor.modal.upload import Upload
from evolve.masking import Mask

_PROGRESS_SECONDS = 15
_LOG_ENTRIES, _LOG_CHARACTERS, _LOG_SECONDS = 100, 6000, 20
_UPLOADED, _PINS = "/etc/evolve-uploaded.txt", "/etc/evolve-pins.txt"
_PRINT_MISSING_PINS = (
    "import importlib.metadata as m, sys; "
    "print(*(pin for pin in sys.argv[1:] if not list(m.distributions(name=pin.split('==')[0]))), sep=chr(10))"
)


async def build_image(app: modal.App, base: str | None, upload: Upload, settings: SandboxSettings) -> str:
    """Build the image, and return its id. `base` is the registry tag to build on."""
    for each in upload.needs.distributions.values():
        if "+" in each.version and not each.is_local and "==" in each.requirement and not base:
            settings.notify(f"Modal gets {each.requirement} for your {each.version}, which public indexes cannot hold.")
    packages = _describe_package_layers(base, upload)
    await _build(packages, app, "Preparing Python and the packages on Modal", settings)
    with tempfile.TemporaryDirectory(prefix="evolve-upload-") as folder:
        await asyncio.to_thread(upload.stage, Path(folder))
        image = _add_install_layer(
            packages.add_local_dir(folder, places.TOP, copy=True), upload.extra_paths
        ).run_commands(
            f"python -I {places.UNPACK} {places.MANIFEST}",
            secrets=[modal.Secret.from_dict(dict(settings.env))] if settings.env and settings.setup else [],
        )
        step = "Uploading the project to Modal" + (" and running `setup`" if settings.setup else "")
        await _build(image, app, step, settings)
    return image.object_id


def _describe_package_layers(base: str | None, upload: Upload) -> modal.Image:
    """Return an image with Python and every package that comes from an index."""
    distributions = upload.needs.distributions
    pins = {name: each.requirement for name, each in sorted(distributions.items()) if not each.is_local}
    uploaded = sorted({EVOLVE, *distributions.keys() - pins.keys()})
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    # Modal would hand the sandbox's command to the image's own entry point, as its arguments.
    image = modal.Image.from_registry(base).entrypoint([]) if base else modal.Image.debian_slim(python_version=version)
    image = image.run_commands(f"printf '%s\\n' {shlex.join(uploaded)} > {_UPLOADED}")
    if base and pins:  # Its own versions stay: they are often the reason for choosing it.
        exact = {name: pin for name, pin in pins.items() if pin.startswith(f"{name}==")}
        image = image.run_commands(f"{shlex.join(['python', '-c', _PRINT_MISSING_PINS, *exact.values()])} > {_PINS}")
        image = _add_install_layer(
            image, [name if name in exact else pins[name] for name in pins], f"--constraints {_PINS}"
        )
    else:
        image = _add_install_layer(image, pins.values())
    options = [WHEELS_ONLY] if WHEELS_ONLY in upload.extra_packages else []  # Modal refuses an option among packages.
    return _add_install_layer(image, [each for each in upload.extra_packages if each != WHEELS_ONLY], *options)


def _add_install_layer(image: modal.Image, packages: Iterable[str], *options: str) -> modal.Image:
    """Return `image` with a layer that installs `packages`.

    Uploaded packages are excluded: another package may require one, and an index may have an unrelated package of
    that name.
    """
    return image.uv_pip_install(*packages, extra_options=" ".join([f"--excludes {_UPLOADED}", *options]))


async def _build(image: modal.Image, app: modal.App, step: str, settings: SandboxSettings) -> None:
    """Build an image and report progress. Raise `ExecutionError` with the build's log if it fails."""
    began = time.monotonic()
    settings.notify(step)
    building = asyncio.ensure_future(image.build.aio(app))
    try:
        while not (await asyncio.wait([building], timeout=_PROGRESS_SECONDS))[0]:
            settings.notify(f"{step}: {time.monotonic() - began:.0f} s so far")
        building.result()
    except ImageBuildError as error:
        try:
            log = await asyncio.wait_for(_fetch_log(image), _LOG_SECONDS)
        except (Error, asyncio.TimeoutError):
            log = f"Its log could not be fetched. Try `modal image logs {error.image_id}`."
        mask = Mask(settings.env.values())
        raise ExecutionError(f"{step} failed. {mask(str(error))}\n{mask(log)[-_LOG_CHARACTERS:]}".strip()) from error
    finally:
        building.cancel()


async def _fetch_log(image: modal.Image) -> str:
    return "".join([entry.message async for entry in image.logs.tail.aio(_LOG_ENTRIES)])
