"""Chooses the environment variables, cores and extra packages that a worker starts with."""

import configparser
import os
import site
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from evolve.executor.base import SandboxSettings

WHEELS_ONLY = "--only-binary=:all:"
"""Among the packages to install, this says that the project is a stranger's, so that none of its code may run."""

_INSTALLER_PREFIXES = ("UV_", "PIP_", "XDG_", "SSL_")
_INSTALLER_NAMES = ("HOME", "NETRC", "SSH_AUTH_SOCK", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_PIP_OPTIONS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "cert": "SSL_CERT_FILE",
}

_HARMLESS_VARIABLES = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "PYTHONUTF8", "PYTHONHOME"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CC", "CXX", "CUDA_HOME", "JAVA_HOME", "SDKROOT", "DEVELOPER_DIR"),
)
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def build_worker_environment(settings: SandboxSettings, slot: int, size: int) -> dict[str, str]:
    """Return the environment variables of the worker in `slot`, which is one of `size` workers."""
    # Left alone, each worker's numerical libraries would start a thread for every core.
    threads = settings.cpus or max(1, len(_list_usable_cores()) // size)
    env = build_thread_limits(threads) | _copy_variables(
        _HARMLESS_VARIABLES if settings.cpus else _HARMLESS_VARIABLES + _THREADS
    )
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    env |= build_python_environment(settings.cpus) | _build_user_site_variables()
    if settings.network:
        env |= _copy_variables(_CERTIFICATES)
        env |= {name: address for name, address in _copy_variables(_PROXIES).items() if "@" not in address}
    env |= settings.env
    env["CUDA_VISIBLE_DEVICES"] = env["HIP_VISIBLE_DEVICES"] = settings.gpus[slot] if settings.gpus else ""
    return env


def build_install_command(packages: Sequence[str], project: Path, target: Path) -> tuple[str, ...]:
    """Return the command that installs `packages` into `target`, with uv or else with pip.

    With `WHEELS_ONLY`, nothing is built, and the installer keeps out of the project, whose files could configure it.
    """
    options = [WHEELS_ONLY] if WHEELS_ONLY in packages else []
    wanted = (*options, "--", *(package for package in packages if package != WHEELS_ONLY))
    folder = project.anchor if options else str(project)
    try:
        from uv import find_uv_bin

        uv = find_uv_bin()
    except (ImportError, FileNotFoundError):  # A cluster's node or a container need not have Evolve's dependencies.
        pip = (sys.executable, "-m", "pip", "install", "--no-input", "--target", str(target), *wanted)
        return ("/bin/sh", "-c", 'cd "$0" && exec "$@"', folder, *pip)
    place = ("--directory", folder, "--python", sys.executable, "--target", str(target))
    return (uv, "pip", "install", "--compile-bytecode", "--color", "never", *place, *wanted)


def build_installer_environment() -> dict[str, str]:
    """Return the user's variables that tell uv their package index and their credentials for it."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_INSTALLER_PREFIXES) or name.upper() in _INSTALLER_NAMES
    }
    return env if "UV_DEFAULT_INDEX" in env else _read_pip_indexes() | env


def _read_pip_indexes() -> dict[str, str]:
    """Return pip's index settings as variables for uv.

    uv does not read pip's configuration, so it would otherwise use the public index in place of a private one.
    """
    files = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", f"{sys.prefix}/pip.conf")
    config = configparser.RawConfigParser(strict=False)
    config.read([*map(os.path.expanduser, files), os.environ.get("PIP_CONFIG_FILE", "")])
    indexes = {}
    for option, variable in _PIP_OPTIONS.items():
        configured = config.get("install", option, fallback=config.get("global", option, fallback=""))
        if value := os.environ.get("PIP_" + option.upper().replace("-", "_"), configured):
            indexes[variable] = ("," if option == "find-links" else " ").join(value.split())
    return indexes


def build_keyless_environment() -> dict[str, str]:
    """Return the variables that a process needs to start workers and install packages, without any model's key."""
    names = (*_HARMLESS_VARIABLES, *_CERTIFICATES, *_PROXIES, "PATH", "PYTHONPATH", "TMPDIR", "CUDA_VISIBLE_DEVICES")
    return _copy_variables(names) | _build_user_site_variables() | build_installer_environment()


def build_python_environment(cpus: int | None) -> dict[str, str]:
    """Return the variables that make Python behave the same in every sandbox, local or remote."""
    env = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "MPLBACKEND": "Agg"}
    if cpus:
        env["PYTHON_CPU_COUNT"] = str(cpus)
    return env


def build_thread_limits(threads: int) -> dict[str, str]:
    """Return the variables that limit numerical libraries to this many threads."""
    return dict.fromkeys(_THREADS, str(threads))


def choose_cores(settings: SandboxSettings, slot: int) -> tuple[int, ...]:
    """Return the cores for the worker in `slot`, or an empty tuple for all cores.

    Workers share a core only when there are not enough.
    """
    cores, count = _list_usable_cores(), settings.cpus or 0
    return tuple(sorted({cores[(slot * count + index) % len(cores)] for index in range(count)}))


def get_certificate_paths(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the certificate files and folders that the variables in `env` name."""
    return tuple(env[name] for name in _CERTIFICATES if env.get(name))


def _list_usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def _build_user_site_variables() -> dict[str, str]:
    return {"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {"PYTHONNOUSERSITE": "1"}


def _copy_variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
