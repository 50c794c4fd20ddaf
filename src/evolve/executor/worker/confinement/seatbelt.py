"""The level for macOS. It has never been run."""

import json
import os
from collections.abc import Iterable, Sequence

from evolve.executor.worker.confinement import base
from evolve.executor.worker.confinement.base import Confinement
from evolve.executor.worker.layout import Layout
from evolve.executor.worker.probe import SANDBOX_EXEC

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/System/Library", "/System/Cryptexes", "/System/Volumes/Preboot/Cryptexes"),
    *("/Library/Apple", "/Library/Developer", "/Library/Frameworks", "/Library/Fonts", "/Applications/Xcode.app"),
    *("/opt/homebrew", "/opt/local", "/nix/store", "/var/db/timezone", "/var/db/dyld", "/var/select"),
    *("/etc/ssl", "/etc/hosts", "/etc/passwd", "/etc/group", "/etc/services", "/etc/protocols", "/etc/resolv.conf"),
    *("/etc/localtime", "/etc/apache2/mime.types", "/dev/random", "/dev/urandom"),
)
_ALWAYS = """(version 1)
(deny default)
(allow process-fork process-exec file-read-metadata ipc-posix-sem ipc-posix-shm)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow file-read-data (literal "/"))
(allow file-read* file-write-data (literal "/dev/null") (literal "/dev/zero") (subpath "/dev/fd"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow system-socket (socket-domain AF_UNIX))"""
_NETWORK = """(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-inbound network-bind (local ip))
(allow mach-lookup (global-name "com.apple.dnssd.service") (global-name "com.apple.trustd.agent")
  (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration"))"""
_GPU = """(allow iokit-open iokit-get-properties)
(allow mach-lookup (global-name "com.apple.MTLCompilerService"))"""


class Seatbelt(Confinement):
    """Fork is unsafe on macOS, so each child is a fresh process, started through `sandbox-exec`."""

    def enter(self) -> Layout:
        self._profile = os.path.join(self.start.folder, "profile.sb")
        with open(self._profile, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(self.profile())
        return self.layout

    def command(self, arguments: Sequence[str]) -> list[str]:
        return [SANDBOX_EXEC, "-f", self._profile, *arguments]

    def profile(self) -> str:
        start, layout = self.start, self.layout
        readable = _filters("subpath", base.readable_paths(start, layout, _SYSTEM))
        listable = _filters("literal", ["/", *base.listable_paths(start, layout)])
        writable = _filters("subpath", layout.writable)
        rules = [
            _ALWAYS,
            f"(allow file-read* file-map-executable {readable} {writable})",
            f"(allow file-read-data {listable})",
            f"(allow file-write* network-bind network-inbound network-outbound {writable})",
        ]
        return "\n".join(rules + [_NETWORK] * start.network + [_GPU] * start.gpu)


def _filters(kind: str, paths: Iterable[str]) -> str:
    real = sorted({os.path.realpath(path) for path in paths})
    return " ".join(f"({kind} {json.dumps(path, ensure_ascii=False)})" for path in real)
