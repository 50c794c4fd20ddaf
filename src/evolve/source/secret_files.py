"""Decides which of a project's files are secrets, by name or by content."""

import os
import re
from functools import lru_cache

from pathspec import GitIgnoreSpec

from evolve.source.detectors import find_credentials
from evolve.source.name_filter import compile_name_filter

_LARGEST_BYTES = 16 << 10
"""A larger file is a secret only by its name."""

_SETTINGS_SUFFIXES = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "properties", "xml")
_CONFIG = re.compile(rf"\.?[^.]*|.*\.({'|'.join(_SETTINGS_SUFFIXES)}|txt|env|cnf|config|tfvars|asc|pem|key)|\.env.*")
_CODE = re.compile(r".*\.(py[iwx]?|ipynb|[cm]?[jt]sx?|[ch](pp)?|cc|cu|rs|go|java|kt|rb|sh|so|pyd)")
_STEMS = ("secrets", "secrets.*", "*[-_.]secrets", "secret", "credentials", "*[-_.]credentials", "creds", "api[-_]keys")
_NAME_PATTERNS = (
    *(".env*", "*.env", ".netrc", "_netrc", ".pypirc", ".npmrc", ".pgpass", ".git-credentials", ".htpasswd"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.p8", "*.jks", "*.keystore", "*.keytab", "*.kdbx", "*.ovpn"),
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", ".ssh/", ".gnupg/", ".password-store/"),
    *(".aws/", ".azure/", ".kube/", ".docker/", ".oci/", ".kaggle/", ".terraform/", ".secrets", ".secrets.*"),
    *("**/.config/gcloud/", "**/.config/gh/", "**/.huggingface/token", "**/huggingface/*token*"),
    *(".modal.toml", ".boto", ".s3cfg", ".dockercfg", ".databrickscfg", ".my.cnf", ".vault-token", ".vault_pass*"),
    *(".terraformrc", "*.tfrc.json", "*.tfstate", "*.tfstate.*", "*.tfvars", "*.tfvars.json", "rclone.conf"),
    *("kubeconfig", "*.kubeconfig", "kubeconfig.y*ml", "kaggle.json", "token.json", "token.pickle", "auth.json"),
    *("client_secret*.json", "service[-_]account*.json", "serviceaccount*.json", "*firebase-adminsdk*.json"),
    *("secrets.txt", "credentials.txt", "*accesskeys.csv", ".credentials*", "*.secret", "*.secrets"),
    *(f"{stem}.{suffix}" for stem in _STEMS for suffix in _SETTINGS_SUFFIXES),
)
_NAMES = GitIgnoreSpec.from_lines(_NAME_PATTERNS)
_is_possible_name = compile_name_filter(_NAME_PATTERNS)
_FOLDERS = {"secrets", "credentials"}
"""Everything in these folders except code is secret. So is a file that has one of these names."""
_CREDENTIAL_FILE = re.compile(
    r"\A\s*(-+ ?BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File|AGE-SECRET-KEY-)"
    r'|\A\s*\{(?=.*"type": ?"(service_account|authorized_user)")(?=.*"(private_key|refresh_token)":)'
    r'|\A\s*\{(?=.*"client_id":)(?=.*"client_secret": ?"[^"])'
    r'|\A\s*\{\s*"username": ?"[^"]*",\s*"key": ?"'
    r"|\A\s*apiVersion: v1\s(?=.*\bclient-key-data:)",
    re.DOTALL,
)
_PEM_LABEL = re.compile(rb"BEGIN ([A-Za-z0-9 ]+?) ?-")
_LARGEST_CERTIFICATES_BYTES = 1 << 20
_LONGEST_LIST = 1024
"""The most characters in a file that is checked for being only a list of keys."""


def is_config(path: str) -> bool:
    """Return whether a file is named like settings or plain text, in which a value needs no quotes."""
    return bool(path and _CONFIG.fullmatch(path.rpartition("/")[2].lower()))


def has_secret_name(path: str) -> bool:
    """Return whether the name alone marks a secret file or, with a final `/`, a folder of secrets."""
    return _NAMES.match_file(path.lower()) or path.lower().rstrip("/").rpartition("/")[2] in _FOLDERS


def is_secret(path: str, entry: os.DirEntry[str], *, by_content: bool = True) -> bool:
    """Return whether a file or folder is a secret. A file that cannot be read is judged by its name only.

    `path` is relative to the project, and ends with `/` for a folder.
    """
    path = path.lower()
    if _matches_a_name(path) and not (path.endswith(".pem") and _is_certificates(entry)):
        return True
    if not entry.is_file(follow_symlinks=False):
        return False
    if not _FOLDERS.isdisjoint(path.split("/")) and not _CODE.fullmatch(path):
        return True
    if not by_content or entry.stat().st_size > _LARGEST_BYTES or not is_config(path):
        return False
    try:
        with open(entry, encoding="utf-8-sig", errors="replace") as file:
            return _is_mostly_credentials(file.read())
    except OSError:
        return False


def _matches_a_name(path: str) -> bool:
    folder, _, name = path.rstrip("/").rpartition("/")
    return (_is_possible_name(name) or _has_possible_name(folder)) and _NAMES.match_file(path)


@lru_cache(maxsize=1)  # A folder's entries come one after the other.
def _has_possible_name(folder: str) -> bool:
    return any(map(_is_possible_name, folder.split("/")))


def _is_certificates(entry: os.DirEntry[str]) -> bool:
    """Return whether a file has certificates and no key, like the list of authorities that a library ships."""
    try:
        if not entry.is_file(follow_symlinks=False) or entry.stat().st_size > _LARGEST_CERTIFICATES_BYTES:
            return False
        with open(entry, "rb") as file:
            return set(_PEM_LABEL.findall(file.read())) == {b"CERTIFICATE"}
    except OSError:
        return False


def _is_mostly_credentials(text: str) -> bool:
    """Return whether a text is mostly credentials.

    Settings with one password among many other values are not, because the code needs those values.
    """
    if _CREDENTIAL_FILE.match(text):
        return True
    spans = find_credentials(text, is_code=False) if len(text) <= _LONGEST_LIST else []
    return 2 * sum(end - start for start, end in spans) > len("".join(text.split()))
