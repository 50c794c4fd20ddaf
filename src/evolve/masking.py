"""Keeps secret values out of text."""

import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote

HIDDEN = "[hidden]"
SHORTEST_KEY = 12
"""Anything shorter is a placeholder such as `ollama`, which ordinary code may hold too."""

_USER_INFO = re.compile(r"(?:([^:/@?#]*):(.*)|([^:/?#]+))(?=@)")
_HOST_AND_PORT = re.compile(r"[^:/@]+:\d+[/?#]")
_PARAMETER = re.compile(r"[?&;#](?:([^=&;#?]*)=)?([^&#]+)")
_PATH = re.compile(r"[^/?#]*(/[^?#]*)")
_SEGMENT = re.compile(r"[^/;=]+")
_NAMES_A_CREDENTIAL = re.compile(
    r"(key|token|secret|pass(word|wd|phrase)?|pwd|credentials?|auth(orization)?|cookie|sig(nature)?)$", re.IGNORECASE
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_WORDS_OR_NUMBER = re.compile(r"\d+|[A-Za-z]+|[a-z]*\d\d?[a-z]*")
_CUT = re.compile(r"\n\[\.\.\.[^\]\n]{0,60}\]\n")
_SHORTEST_PIECE = 6


def names_a_credential(name: str) -> bool:
    """Return whether a name ends in a word such as `key`, `token` or `password`."""
    return _NAMES_A_CREDENTIAL.search(name) is not None


def looks_random(value: str) -> bool:
    """Return whether a value contains a UUID, or a long run of mixed characters as generated keys do."""
    return bool(_UUID.search(value)) or any(
        not _WORDS_OR_NUMBER.fullmatch(run) or len(re.findall("[a-z][A-Z]", run)) > max(3, len(run) // 6)
        for run in _RUN.findall(value)
    )


def find_secret_spans(address: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each credential in a URL's user info, path, query and fragment, in that order."""
    if "://" not in address:
        return
    start, is_web = address.index("://") + 3, address.lower().startswith(("http", "ws"))
    if (user := _USER_INFO.match(address, start)) and not (is_web and _HOST_AND_PORT.match(address, start)):
        if looks_random(user[1] or ""):
            yield user.span(1)
        yield user.span(3 if user[3] else 2)
        start = user.end()
    path = _PATH.match(address, start)
    for segment in _SEGMENT.finditer(address, *path.span(1)) if path and is_web else ():  # A database's names files.
        if looks_random(segment[0]):
            yield segment.span()
    for parameter in _PARAMETER.finditer(address, path.end() if path else start):
        if names_a_credential(parameter[1] or "") or (is_web and looks_random(parameter[2])):
            yield parameter.span(2)


def find_passwords(address: str) -> list[str]:
    """Return the credentials in a URL, both as written and percent-decoded."""
    found = [address[start:end] for start, end in find_secret_spans(address)]
    return [*found, *map(unquote, found)]


def without_password(address: str) -> str:
    """Return a URL with each credential replaced by `[hidden]`."""
    for start, end in reversed(list(find_secret_spans(address))):
        address = address[:start] + HIDDEN + address[end:]
    return address


def replace_whole_or_cut(text: str, value: str, mask: str) -> str:
    """Replace a value, and what is left of it on either side of a `[...]` line where the text was shortened."""
    text = text.replace(value, mask)
    for cut in reversed(list(_CUT.finditer(text))) if "\n[..." in text else ():
        before, after = text[: cut.start()], text[cut.end() :]
        sizes = range(len(value) - 1, _SHORTEST_PIECE - 1, -1)
        if size := next((size for size in sizes if before.endswith(value[:size])), 0):
            before = before[:-size] + mask
        if size := next((size for size in sizes if after.startswith(value[-size:])), 0):
            after = mask + after[size:]
        text = before + cut[0] + after
    return text


class Mask:
    """Replaces each of some values with `[hidden]`. Values under `shortest` characters are no secrets, and stay."""

    def __init__(self, values: Iterable[str] = (), *, shortest: int = 4, then: Callable[[str], str] = str) -> None:
        """Take the values to hide. `then` is applied to a text after they have been replaced."""
        self.values = sorted({value for value in values if len(value) >= shortest}, key=len, reverse=True)
        self._then = then

    def __call__(self, text: str) -> str:
        """Return a text with the values hidden."""
        for value in self.values:
            text = replace_whole_or_cut(text, value, HIDDEN)
        return self._then(text)

    def in_bytes(self, content: bytes) -> bytes:
        """Return bytes with the values hidden. `then` is not applied."""
        for value in self.values:
            content = content.replace(value.encode(errors="replace"), HIDDEN.encode())
        return content
