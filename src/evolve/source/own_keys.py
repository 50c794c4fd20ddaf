"""Masks Evolve's own API keys in the snapshot, where a project's file contains one.

No key is stored, so a patch gets it back from the user's own file.
"""

import re
from collections.abc import Sequence
from itertools import count

from evolve.masking import HIDDEN, SHORTEST_KEY

MASK = re.compile(rb"(\[hidden(?:#\d+)?\])")
_KEY = rb"([^\s\[\]\"']{%d,})" % SHORTEST_KEY


def mask_keys(content: bytes, keys: Sequence[str]) -> bytes:
    """Replace each key with its own mask, one that the file did not contain. The longest key must come first.

    Content without keys is returned itself.
    """
    for key in keys:
        if (encoded := key.encode(errors="replace")) in content:
            content = content.replace(encoded, _choose_mask(content))
    return content


def _choose_mask(content: bytes) -> bytes:
    masks = (f"[hidden#{number}]".encode() if number > 1 else HIDDEN.encode() for number in count(1))
    return next(mask for mask in masks if mask not in content)


def find_keys(masked: bytes, real: bytes) -> dict[bytes, bytes]:
    """Return the key behind each mask, read from the nearest line of the real file that is otherwise the same."""
    keys: dict[bytes, bytes] = {}
    lines = [line.strip() for line in real.splitlines()]
    for number, line in enumerate(map(bytes.strip, masked.splitlines())):
        parts = MASK.split(line)
        if len(parts) == 1 or line in lines:
            continue
        pattern = re.compile(
            b"".join(
                re.escape(part) if place % 2 == 0 else b"(%s)" % re.escape(part) if part in real else _KEY
                for place, part in enumerate(parts)
            )
        )
        nearest = sorted(range(len(lines)), key=lambda other: abs(other - number))
        if found := next(filter(None, (pattern.fullmatch(lines[other]) for other in nearest)), None):
            keys = dict(zip(parts[1::2], found.groups(), strict=True)) | keys
    return keys


def unmask(content: bytes, keys: dict[bytes, bytes]) -> bytes:
    """Replace each mask with its key. A mask with no known key stays."""
    return MASK.sub(lambda mask: keys.get(mask[0], mask[0]), content)
