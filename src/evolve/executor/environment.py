"""The variables, cores and extra packages that a worker starts with."""

import configparser
import os
import site
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from evolve.executor.base import SandboxSettings

_INSTALLER_PREFIXES = ("UV_", "PIP_", "XDG_", "SSL_")
_INSTALLER_NAMES = ("HOME", "NETRC", "SSH_AUTH_SOCK", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_PIP_OPTIONS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "cert": "SSL_CERT_FILE",
}


def install_command(packages: Sequence[str], project: Path, target: Path) -> tuple[str, ...]:
    try:
        from uv import find_uv_bin

        uv = find_uv_bin()
    except (ImportError, FileNotFoundError):  # A cluster's node or a container need not have Evolve's dependencies.
        pip = (sys.executable, "-m", "pip", "install", "--no-input", "--target", str(target), "--", *packages)
        return ("/bin/sh", "-c", 'cd "$0" && exec "$@"', str(project), *pip)
    place = ("--directory", str(project), "--python", sys.executable, "--target", str(target))
    return (uv, "pip", "install", "--compile-bytecode", "--color", "never", *place, "--", *packages)


def installer_environment() -> dict[str, str]:
    """The user's variables that lead uv to their package index, and to their credentials for it."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_INSTALLER_PREFIXES) or name.upper() in _INSTALLER_NAMES
    }
    return env if "UV_DEFAULT_INDEX" in env else _indexes_of_pip() | env


def _indexes_of_pip() -> dict[str, str]:
    """uv reads none of pip's configuration, and would pass a private index by for the public one."""
    files = ("/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf", f"{sys.prefix}/pip.conf")
    config = configparser.RawConfigParser(strict=False)
    config.read([*map(os.path.expanduser, files), os.environ.get("PIP_CONFIG_FILE", "")])
    indexes = {}
    for option, variable in _PIP_OPTIONS.items():
        configured = config.get("install", option, fallback=config.get("global", option, fallback=""))
        if value := os.environ.get("PIP_" + option.upper().replace("-", "_"), configured):
            indexes[variable] = ("," if option == "find-links" else " ").join(value.split())
    return indexes


_ORDINARY = (
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "PYTHONUTF8", "PYTHONHOME"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CC", "CXX", "CUDA_HOME", "JAVA_HOME", "SDKROOT", "DEVELOPER_DIR"),
)
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "all_proxy", "no_proxy")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def worker_environment(settings: SandboxSettings, slot: int, size: int) -> dict[str, str]:
    """What the worker in `slot`, one of `size`, and the code that it evaluates may see."""
    # Left alone, each worker's numerical libraries would start a thread for every core.
    threads = settings.cpus or max(1, len(_usable_cores()) // size)
    env = thread_limits(threads) | _inherited(_ORDINARY + _THREADS * (not settings.cpus))
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    env |= python_environment(settings.cpus) | _user_site()
    if settings.network:
        env |= _inherited(_CERTIFICATES)
        env |= {name: address for name, address in _inherited(_PROXIES).items() if "@" not in address}
    env |= settings.env
    env["CUDA_VISIBLE_DEVICES"] = env["HIP_VISIBLE_DEVICES"] = settings.gpus[slot] if settings.gpus else ""
    return env


def keyless_environment() -> dict[str, str]:
    """The variables that a process needs to start workers and to install packages for them."""
    names = (*_ORDINARY, *_CERTIFICATES, *_PROXIES, "PATH", "PYTHONPATH", "TMPDIR", "CUDA_VISIBLE_DEVICES")
    return _inherited(names) | _user_site() | installer_environment()


def python_environment(cpus: int | None) -> dict[str, str]:
    """What makes evaluated code behave alike, here and in the cloud."""
    env = {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "MPLBACKEND": "Agg"}
    if cpus:
        env["PYTHON_CPU_COUNT"] = str(cpus)
    return env


def thread_limits(threads: int) -> dict[str, str]:
    return dict.fromkeys(_THREADS, str(threads))


def worker_cores(settings: SandboxSettings, slot: int) -> tuple[int, ...]:
    """The cores for the worker in `slot`, apart from other workers' while there are enough. Empty means all."""
    cores, count = _usable_cores(), settings.cpus or 0
    return tuple(sorted({cores[(slot * count + index) % len(cores)] for index in range(count)}))


def certificate_paths(env: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(env[name] for name in _CERTIFICATES if env.get(name))


def _usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def _user_site() -> dict[str, str]:
    return {"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {"PYTHONNOUSERSITE": "1"}


def _inherited(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
