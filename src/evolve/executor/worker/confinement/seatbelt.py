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
    """The sandbox level that uses Seatbelt on macOS.

    Fork is unsafe on macOS, so each child is a fresh process, started through `sandbox-exec`.
    """

    def enter(self) -> Layout:
        """Write the profile that each child is started with."""
        self._profile = os.path.join(self.start.folder, "profile.sb")
        with open(self._profile, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(self.render_profile())
        return self.layout

    def wrap_command(self, arguments: Sequence[str]) -> list[str]:
        """Return the command that runs `arguments` under the profile."""
        return [SANDBOX_EXEC, "-f", self._profile, *arguments]

    def render_profile(self) -> str:
        """Return the text of the Seatbelt profile."""
        start, layout = self.start, self.layout
        readable = _render_filters("subpath", base.find_readable_paths(start, layout, _SYSTEM))
        listable = _render_filters("literal", ["/", *base.find_listable_paths(start, layout)])
        writable = _render_filters("subpath", layout.writable)
        rules = [
            _ALWAYS,
            f"(allow file-read* file-map-executable {readable} {writable})",
            f"(allow file-read-data {listable})",
            f"(allow file-write* network-bind network-inbound network-outbound {writable})",
        ]
        if start.network:
            rules.append(_NETWORK)
        if start.gpu:
            rules.append(_GPU)
        return "\n".join(rules)


def _render_filters(kind: str, paths: Iterable[str]) -> str:
    real = sorted({os.path.realpath(path) for path in paths})
    return " ".join(f"({kind} {json.dumps(path, ensure_ascii=False)})" for path in real)
