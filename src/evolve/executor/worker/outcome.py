"""Turns what an entry point returned or raised into an `Evaluation`."""

import base64
import errno
import io
import linecache
import math
import numbers
import os
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

import evolve
from evolve.executor.worker.text import Redactor
from evolve.program import Evaluation
from evolve.text import shorten

MAX_IMAGES, MAX_IMAGE_BYTES = 4, 256 << 10

_IMAGE_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}
_SVG = re.compile(rb"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?(<!DOCTYPE[^>]*>\s*)?<svg\b", re.DOTALL)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".svg")

MAX_VALUES = 1000
MAX_NAME_CHARACTERS = 200
MAX_NOTE_CHARACTERS = 4000
MAX_NOTES_CHARACTERS = 64_000
MAX_ERROR_CHARACTERS = 6000

_INTERNAL_FILES = (os.path.dirname(evolve.__file__) + os.sep, "<frozen importlib", "<frozen runpy")


def evaluation_from_value(value: object, redact: Redactor) -> Evaluation:
    """Convert what an entry point returned into an evaluation."""
    if type(value) is ScorerAnswer:
        return Evaluation(answer=str(value))
    try:
        if (number := to_number(value)) is not None:
            return Evaluation(metrics={"": number})
        if isinstance(value, Mapping):
            return _evaluation_from_mapping(value, redact)
        shown = "None" if value is None else f"a {type(value).__name__} ({redact(repr(value), 200)})"
        return Evaluation(error=f"The entry point returned {shown}. It must return a dict of metrics, or one number.")
    except BaseException as error:  # The value's own methods are the user's code.
        return evaluation_from_error(error, redact)


def evaluation_from_error(error: BaseException, redact: Redactor) -> Evaluation:
    """Convert an exception into a failed evaluation, whose traceback shows only the user's code."""
    if isinstance(error, ScriptError):
        return Evaluation(error=redact(str(error), MAX_ERROR_CHARACTERS))
    summary = traceback.TracebackException.from_exception(error)
    for file, line, name, text in getattr(error, "__dict__", {}).get("_evolve_frames", ()):  # From another process.
        summary.stack.append(traceback.FrameSummary(file, line, name, line=text))
    _drop_own_frames(summary)
    text = "".join(summary.format()) + _explain_error(error)
    return Evaluation(error=redact(text.strip(), MAX_ERROR_CHARACTERS))


def withhold_error(error: BaseException, hidden_names: Collection[str]) -> BaseException:
    """Return an error without its message and traceback, if it came through code that uses one of the names."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for frame in (frame for each in chain for frame in traceback.extract_tb(each.__traceback__)):
        if frame.lineno and not frame.filename.startswith(_INTERNAL_FILES):
            last = getattr(frame, "end_lineno", None) or frame.lineno  # Python 3.10 has no such field.
            code = "".join(linecache.getlines(frame.filename)[frame.lineno - 1 : last])
            if not {frame.name, *re.findall(r"\w+", code)}.isdisjoint(hidden_names):
                own = getattr(error, "__dict__", {}).get("_evolve_frames", ())  # Those of the candidate's process.
                return ScriptError(
                    "The script ran held-out or hidden code before its entry point, so the error's text is left out.\n"
                    + " at: ".join([type(error).__name__, *(text for *_, text in own[-1:])])
                )
    return error


class TooLargeError(Exception):
    """An image is larger than `MAX_IMAGE_BYTES`."""


def to_image_url(value: object, redact: Redactor) -> str | None:
    """Return a `data:` URL for a value that is an image, or else `None`. Raise `TooLargeError` for a large one."""
    content = _read_image_bytes(value)
    kind = next((kind for start, kind in _IMAGE_SIGNATURES.items() if content.startswith(start)), None)
    if kind is None and not _SVG.match(content[:2000]):
        return None
    if len(content) > MAX_IMAGE_BYTES:
        raise TooLargeError
    if kind is None:
        kind, text = "svg+xml", redact(content.decode(errors="replace"))
        # Without its namespace, a browser shows nothing.
        content = (
            text if "xmlns=" in text else text.replace("<svg", '<svg xmlns="http://www.w3.org/2000/svg"', 1)
        ).encode()
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _read_image_bytes(value: Any) -> bytes:
    """Return the bytes of a value that may be an image: a path, a figure, text or bytes."""
    if isinstance(value, os.PathLike) and str(value).lower().endswith(_IMAGE_SUFFIXES) and os.path.isfile(value):
        with open(value, "rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    if hasattr(type(value), "savefig"):
        value.savefig(drawn := io.BytesIO(), format="png")
        return drawn.getvalue()
    for method in ("_repr_png_", "_repr_svg_"):  # As notebooks ask, which Pillow and Graphviz answer.
        if hasattr(type(value), method):
            value = getattr(value, method)()
    if isinstance(value, str):
        return value[: MAX_IMAGE_BYTES + 1].encode(errors="replace")
    return bytes(value) if isinstance(value, bytes | bytearray) else b""


class ScriptError(Exception):
    """A fault in the script's shape, which a traceback would not explain."""


class ScorerAnswer(str):
    """JSON that a scorer's own code returns in place of metrics. It becomes `Evaluation.answer`."""


def _evaluation_from_mapping(values: Mapping[Any, Any], redact: Redactor) -> Evaluation:
    """Sort the values of a returned mapping into metrics, images and notes."""
    if len(values) > MAX_VALUES:
        return Evaluation(error=f"The entry point returned {len(values):,} values, past the limit of {MAX_VALUES:,}.")
    metrics, others, images, examples = {}, {}, dict[str, str](), dict[str, float]()
    for key, value in values.items():
        name = redact(str(key))[:MAX_NAME_CHARACTERS]
        if (number := to_number(value)) is not None:
            metrics[name] = number
            continue
        if name == "example_scores" and (examples := _read_example_scores(value, redact)):
            continue
        try:
            if (image := to_image_url(value, redact)) is None:
                others[name] = value
            elif len(images) < MAX_IMAGES:
                images[name] = image
            else:
                others[name] = f"(a picture past the limit of {MAX_IMAGES})"
        except TooLargeError:
            others[name] = f"(a picture past the limit of {MAX_IMAGE_BYTES >> 10} KiB)"
    share = min(MAX_NOTE_CHARACTERS, MAX_NOTES_CHARACTERS // max(1, len(others)))
    notes = {name: redact(str(value), share) for name, value in others.items()}
    return Evaluation(metrics=metrics, notes=notes, example_scores=examples, images=images)


def _read_example_scores(value: Any, redact: Redactor) -> dict[str, float]:
    """Return the finite scores in a mapping, list or array of numbers, or nothing if it holds anything else."""
    if not (hasattr(value, "items") or isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1):
        return {}
    pairs = value.items() if hasattr(value, "items") else ((f"example {n}", each) for n, each in enumerate(value))
    scores = {
        shorten(redact(str(key)), MAX_NAME_CHARACTERS): to_number(each) for key, each in islice(pairs, MAX_VALUES)
    }
    finite = {name: float(score) for name, score in scores.items() if score is not None and math.isfinite(score)}
    return {} if None in scores.values() else finite


def to_number(value: Any) -> float | None:
    """Return `value` as a plain bool, int or float if it is a real number, and otherwise `None`."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # Scalars of NumPy and its like.
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral) and abs(int(value)) < 1 << 63:
        return int(value)
    decimal = sys.modules.get("decimal")
    if isinstance(value, numbers.Real) or (decimal and isinstance(value, decimal.Decimal)):
        try:
            return float(value)
        except OverflowError:
            return -math.inf if value < 0 else math.inf
    return None


def _drop_own_frames(summary: traceback.TracebackException) -> None:
    """Remove the frames of Evolve and of the import system from a traceback and its causes."""
    pending = [summary]
    while pending:
        each = pending.pop()
        each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(_INTERNAL_FILES)]
        while each is summary and each.stack and _is_standard_library(each.stack[0].filename):
            del each.stack[0]
        pending += filter(None, (each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ())))


def _is_standard_library(filename: str) -> bool:
    """Return whether a frame's file is part of the standard library, as that of `asyncio.run` is."""
    return filename.startswith(("<frozen", os.path.dirname(os.__file__) + os.sep)) and "site-packages" not in filename


def _explain_error(error: BaseException) -> str:
    """Return a sentence about an error that the sandbox may have caused, or an empty string."""
    if isinstance(error, SystemExit):
        return f"The code exited (sys.exit, with {error.code!r}) before the entry point returned a result."
    if isinstance(error, EOFError) and "when reading a line" in str(error):
        return "The code waited for input(), but an evaluation has no standard input."
    if isinstance(error, MemoryError):
        return "The code asked for more memory than the machine gives; an evaluation may use `memory_mb`."
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return "The code passed the sandbox's limit on a file's size."
    return ""
