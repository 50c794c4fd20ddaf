"""Reads the packages that a task asks for, and keeps only their names and versions."""

import re
from collections.abc import Iterable, Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_COMMENT = re.compile(r"(?:^|\s)#.*")
_OPTIONS = re.compile(r"\s--\w.*")
_PIP_INSTALL = re.compile(r"^RUN .*?\bpip3? install ([^&;|\n]*)", re.MULTILINE)
_OPTION_WITH_A_VALUE = re.compile(
    r"(?<!\S)(?:-[rcefit]|--(?:requirement|constraint|editable|find-links|target|\S*index-url|trusted-host)) +\S+"
)


def list_requirement_lines(text: str) -> Iterator[str]:
    """Yield the lines of a `requirements.txt`, without comments and trailing options such as hashes."""
    for line in text.replace("\\\n", " ").splitlines():
        if line := _OPTIONS.sub("", _COMMENT.sub("", line).strip()).strip():
            yield line


def list_dockerfile_packages(text: str) -> Iterator[str]:
    """Yield the packages that a Dockerfile's `pip install` commands name."""
    for words in _PIP_INSTALL.findall(text.replace("\\\n", " ")):
        yield from (word.strip("\"'") for word in _OPTION_WITH_A_VALUE.sub("", words).split() if word[0] != "-")


def parse_requirement(line: str) -> Requirement | None:
    """Return the package that a line asks an index for, or `None` if it is an option, a path or a URL."""
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    if requirement.url or requirement.name.endswith((".whl", ".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz")):
        return None
    requirement.name = canonicalize_name(requirement.name)  # With no dot, an installer cannot take it for a file.
    return requirement


def are_installed(requirements: Iterable[Requirement]) -> bool:
    """Tell whether this Python, whose packages the sandbox has too, meets all the requirements."""
    try:
        return all(
            not each.extras and each.specifier.contains(metadata.version(each.name), prereleases=True)
            for each in requirements
            if not each.marker or each.marker.evaluate()
        )
    except (metadata.PackageNotFoundError, ValueError):
        return False
