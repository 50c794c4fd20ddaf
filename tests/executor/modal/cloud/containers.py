"""Runs a command as root in namespaces whose only files are an image's layers, and the system's programs."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

PYTHON_HOME = "/opt/python"
ENV = {"PATH": f"{PYTHON_HOME}/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": "/root"}
STARTED = b"started\n"
"""The first line of the output, once the mounts are made."""

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_CONFIGURATION = ("alternatives", "ld.so.cache", "passwd", "group", "hosts", "nsswitch.conf")
_DEVICES = ("null", "zero", "random", "urandom")
_INTERPRETER = os.path.realpath(sys.base_prefix)


@cache
def why_impossible():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the stand-in's containers have two users, which takes root on Linux"
    if not all(map(shutil.which, ("unshare", "nsenter", "chroot"))):
        return "unshare, nsenter or chroot is missing"
    with tempfile.TemporaryDirectory() as name:
        make_system(Path(name, "system"))
        arguments = command([Path(name, "system")], Path(name, "try"), ["setpriv", "--reuid=65534", "true"])
        tried = subprocess.run(arguments, env=ENV, capture_output=True, text=True)
    return f"containers do not work here: {tried.stderr.strip()}" if tried.returncode else None


def make_system(layer):
    for name in ("etc", "proc", "dev/shm", "root", "tmp", "var/tmp"):
        (layer / name).mkdir(parents=True)
    for name, mode in {"root": 0o700, "tmp": 0o1777, "var/tmp": 0o1777, "dev/shm": 0o1777}.items():
        (layer / name).chmod(mode)
    for path in filter(os.path.islink, _SYSTEM):
        (layer / path[1:]).symlink_to(os.readlink(path))
    for name in _DEVICES:
        (layer / "dev" / name).touch()
    (layer / "dev/fd").symlink_to("/proc/self/fd")
    subprocess.run(["cp", "-a", *filter(os.path.exists, (f"/etc/{name}" for name in _CONFIGURATION)), layer / "etc"])


def make_python(layer):
    """An environment with no packages, over this interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", layer / PYTHON_HOME[1:]], check=True)
    interpreter = os.path.realpath(sys.executable)
    for link in (layer / PYTHON_HOME[1:] / "bin").glob("python*"):
        link.unlink()
        link.symlink_to(interpreter)
    (layer / PYTHON_HOME[1:] / "pyvenv.cfg").write_text(
        f"home = {os.path.dirname(interpreter)}\ninclude-system-site-packages = false\n"
    )
    (layer / _INTERPRETER[1:]).mkdir(parents=True, exist_ok=True)


def command(layers, folder, arguments, *, network=False, shared=None):
    """What it writes goes to `folder / "files"`. `shared` gives further folders of this machine, by their place."""
    root, files, work = (folder / name for name in ("root", "files", "work"))
    for each in (root, files, work):
        each.mkdir(parents=True, exist_ok=True)
    options = f"lowerdir={':'.join(map(str, reversed(layers)))},upperdir={files},workdir={work},volatile"
    steps = [["mount", "-t", "overlay", "overlay", "-o", options, root], ["mount", "-t", "proc", "proc", root / "proc"]]
    system = [path for path in (*_SYSTEM, _INTERPRETER) if os.path.isdir(path) and not os.path.islink(path)]
    steps += [["mount", "--bind", "-o", "ro,X-mount.mkdir", path, root / path[1:]] for path in system]
    steps += [["mount", "--bind", "-o", "X-mount.mkdir", path, root / to[1:]] for to, path in (shared or {}).items()]
    steps += [["mount", "--bind", f"/dev/{name}", root / "dev" / name] for name in _DEVICES]
    steps += [["echo", STARTED.decode().strip()], ["exec", "chroot", root, *arguments]]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    isolation = [] if network else ["--net"]
    return ["unshare", "--mount", "--pid", "--ipc", "--kill-child", *isolation, "sh", "-c", script]


def first_process(pid):
    """Of the container that `command` started as process `pid`."""
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def joining(first, arguments):
    return ["nsenter", f"--target={first}", "--mount", "--pid", "--ipc", "--net", "--root", "--wd", *arguments]
