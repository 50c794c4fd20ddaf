"""Finds what looks like a credential in text: by a service's format, by the name beside it, or by its place in a URL.

Randomness alone never counts, since hashes, UUIDs, alphabets and long numbers are ordinary constants.
"""

import re
from collections.abc import Container, Iterable, Iterator
from functools import cache

from evolve.masking import find_secret_spans, looks_random

_Range = tuple[int, int]

_WORD = re.compile(r"(?:\\[nrt])?([A-Za-z0-9_+/=.:-]{20,})")
_WORD_CHARACTERS = bytes(ord("x" if re.match(r"[A-Za-z0-9_+/=.:-]", chr(byte)) else " ") for byte in range(256))
_LONG_RUN = re.compile(b"x" * 20 + b"x*")
_LONGEST_WORD = 8000
_MAY_HAVE_A_FORMAT = re.compile(r"\d|AKIA|hf_|gh._")
_MORE_FORMATS = (
    r"(?:sk|xai|pplx|nvapi|tvly|GOCSPX|xox[a-z]|xapp)-(?=[\w-]*\d)[\w-]{16,}",
    r"(?:gsk|r8|npm|whsec|hf|gh[pousr]|[rs]k_(?:live|test))_[A-Za-z0-9]{20,}",
    r"(?:github_pat_|AIza|ya29\.)[\w-]{30,}",
)
"""Key formats that detect-secrets lacks, including those of most model providers."""

_PRIVATE_KEY = re.compile(r"BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-+((?:(?!-+END |BEGIN ).){0,10000})", re.DOTALL)
_KEY_LINE = re.compile(r"\\[nr]|([A-Za-z0-9+/]{16,}=*|[A-Za-z0-9+/]{2,}=*(?=(?:\\[nr]|[\s\"'])*\Z))")
_LONGEST_GAP = 120
_URL = re.compile(r"://[^\s\"'`<>\\]{1,2000}")
_SCHEME = re.compile(r"[A-Za-z]{0,20}\Z")
_CHECKSUM = re.compile(r"([0-9a-f]{40}|[0-9a-f]{64})(\.\w+)*")
_BEARER = re.compile(r"B(?:earer|asic) ([A-Za-z0-9_+/=.~-]{12,})")

_ASSIGNMENT = re.compile(
    r"""
    (?P<kind>key|token|secret|pass(?:word|wd?|phrase|code)?|ps?wd?|credentials?|auth(?:orization)?|cookie)
    (?:(?P<comma>["'],)|["'\]]{0,2}[ \t]{0,40}(?::[ ]?&?str[ ]?)?(?:=>|[:=!]?=|:))
    (?:
        [ \t(]{0,40}(?:\r?\n[ \t]{0,80})?[bfru]{0,2}(?P<quote>["'])(?:(?:bearer|basic|token)[ ])?
        (?P<quoted>(?:(?!(?P=quote))[^\n\\]|\\.){6,2000})(?P=quote)
        | [ \t]{0,40}(?:(?:bearer|basic|token)[ ])?(?P<bare>[^\s"'`\\,;()\[\]{}]{6,})(?P<bracket>[()\[\]{])?
    )
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_ASSIGNMENT_STARTS = (b"key", b"token", b"secret", b"pass", b"pw", b"psw", b"credential", b"auth", b"cookie")
_HOLDER = re.compile(
    r"""
    (?:api_?key|access_?key|secret|passw(?:or)?d|pwd|_pw|token|credential)s?(?:_?str|(?P<rest>_\w{1,30}))?
    ["']?[ ]?(?::[\w |.\[\]]{1,40}=|[:=(])\s{0,40}(?:SecretStr\(|[\[(]\s{0,40})?
    (?P<strings>(?:["']{1,3}[\w+/=.:~-]{12,2000}["']{1,3},?\s{0,40}){1,100})
    """,
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
"""Matches code such as `API_KEY_PROD = `, `tokens = [` or `SecretStr(`, where only a random-looking value counts."""
_HOLDER_STARTS = (b"api", b"access", b"secret", b"passw", b"pwd", b"_pw", b"token", b"credential")
_METADATA_SUFFIX = re.compile(r"_(ids?|hash(es)?|chars|alphabet|names?|file|path|dir|url|address|pattern|re)\Z", re.I)
_CONTEXT_PATTERNS = {
    r"""[Aa]uth ?(?:= ?)?\( ?["'][^"'\n]{0,100}["'], ?["']([^"'\s]{6,200})["'] ?\)""": (b"auth",),
    r"""(?i)=[^\s,;()"'=]{1,200}(?:;| )(?:password|pwd)=([^\s;"'\\]{6,200})""": (b"password=", b"pwd="),
    r"""--(?:password|token|api-key)[= ]((?=[A-Za-z_-]{0,200}\d)[^\s"'\\]{8,200})""": (b"--p", b"--t", b"--a"),
    r"""(?:-u|--user) [\w.@-]{1,100}:((?!\d+\b)[^\s"'\\]{6,200})""": (b"-u",),
    r"""mysql\w{0,10} [^\n]{0,200}?(?<= )-p([^\s"'\\]{6,200})""": (b"mysql",),
    r"""[A-Z]PASSWORD=([^\s,;()"'\\]{6,200})(?= [a-z./]|["'])""": (b"password=",),
    r"""login\( ?(?:key ?= ?|[^,()\n]{1,100}, ?)["']([^"'\s]{6,200})["'] ?\)""": (b"login(",),
    r"""(?i)(?:passw(?:or)?d\w{1,30}|\bpass)["']? ?[:=] ?["']((?=[^"'\s\d]{0,200}\d)[^"'\s]{6,200})["']""": (b"pass",),
    r"""(?i)cookie["']?: ?["']?[\w-]{1,100}=([^\s;"'\\]{12,2000})""": (b"cookie",),
}
"""Logins, connection strings, command lines, names such as `PASSWORD_PROD`, and cookies, with the words each needs."""
_LONGEST_NAME = 60
_LOOKUP = re.compile(r"(get|getenv|setdefault|header)\(\s*[\"'][\w.-]*\Z")
_KEY_FOR_ACCESS = re.compile(
    r"(api|access|secret|private|auth|client|service|account|licen[cs]e|sign(ing)?|encryption|subscription|master|app"
    r"|ai|wandb)[_.-]?\Z",
    re.IGNORECASE,
)
_PASS_OF_AN_ACCOUNT = re.compile(r"(db|sql|pg|postgres|redis|smtp|mail|ftp|ssh|proxy|user|admin|root|login)_\Z", re.I)
_PLACEHOLDER = re.compile(r"\[hidden|[{<].*[}>]|\A(?!.{40}).*%[s(]|\A\$[A-Za-z_]+\Z|\A[*x.]+\Z|\A(~|\.{1,2})/|://")
_FOLDER_OR_NUMBER = re.compile(r"/|[A-Za-z]:[/\\]|-?\d*\.\d+(e[+-]?\d+)?\Z")
"""`pwd` also names the working folder, and `pw` a power or a weight."""
_MESSAGE = re.compile(r"(?i:passw)|\A\W|\A[A-Z][a-z]* [a-z]|[.:?] ?\Z")
"""Tells a prompt, an error or the code between two strings from a password of several words."""
_NAME_OR_FILE = re.compile(
    r"[A-Z]+(_[A-Z0-9]+)+|(?i:[a-z_]*(password|passwd|secret|token|key)s?)|[\w/-]+\.(json|ya?ml|txt|pem|key|toml)"
)
_TOKEN = re.compile(r"[A-Za-z0-9_+/=.:~-]{12,}")
_HEX = re.compile(r"[0-9a-fA-F-]+")


def find_credentials(text: str, *, is_code: bool = True, known: Container[str] = ()) -> list[_Range]:
    """Return the start and end of each credential, in order. They do not overlap, and none spans two lines.

    In code, an unquoted word after `password =` is taken for a variable, unless it looks random or is `known`.
    """
    lower = text.encode("ascii", "replace").lower()  # It has one byte for each character.
    found = [
        *_find_private_keys(text),
        *_find_by_format(text, lower),
        *_find_in_urls(text),
        *_find_by_name(text, lower, is_code, known),
    ]
    found += [*_find_in_holders(text, lower), *_find_by_context(text, lower)]
    found += [match.span(1) for match in _BEARER.finditer(text) if looks_random(match[1])]
    spans: list[_Range] = []
    for start, end in sorted(found):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def _find_private_keys(text: str) -> Iterator[_Range]:
    for block in _PRIVATE_KEY.finditer(text):
        end, has_begun = block.start(1), False
        for line in (line for line in _KEY_LINE.finditer(text, *block.span(1)) if line[1]):
            if line.start() - end > _LONGEST_GAP:  # Code that reads such a file quotes its first line too.
                break
            if has_begun := has_begun or looks_random(line[1]):
                end = line.end()
                yield line.span(1)


def _find_matches(
    pattern: re.Pattern[str], starts: Iterable[bytes], text: str, lower: bytes
) -> Iterator[re.Match[str]]:
    """Do as `finditer`, for a pattern that starts with one of these words, without trying it at each character."""
    end = 0
    for place in sorted(place for word in starts for place in _find_places(word, lower)):
        if place >= end and (match := pattern.match(text, place)):
            end = match.end()
            yield match


def _find_places(word: bytes, text: bytes) -> Iterator[int]:
    place = -1
    while (place := text.find(word, place + 1)) >= 0:
        yield place


def _find_by_format(text: str, lower: bytes) -> Iterator[_Range]:
    runs = _LONG_RUN.finditer(lower.translate(_WORD_CHARACTERS))
    for word in (word for run in runs for word in _WORD.finditer(text, max(0, run.start() - 1), run.end())):
        if len(word[1]) <= _LONGEST_WORD and _MAY_HAVE_A_FORMAT.search(word[1]):
            start = word.start(1)
            yield from ((start + found.start(), start + found.end()) for found in _compile_formats().finditer(word[1]))


@cache
def _compile_formats() -> re.Pattern[str]:
    """Join the patterns of detect-secrets that need no context.

    Its own scan is not used, because that gives no positions and may call the services.
    """
    from detect_secrets.plugins import (
        aws,
        azure_storage_key,
        discord,
        github_token,
        gitlab_token,
        jwt,
        mailchimp,
        pypi_token,
        sendgrid,
        square_oauth,
        telegram_token,
        twilio,
    )

    detectors = (
        aws.AWSKeyDetector,
        azure_storage_key.AzureStorageKeyDetector,
        discord.DiscordBotTokenDetector,
        github_token.GitHubTokenDetector,
        gitlab_token.GitLabTokenDetector,
        jwt.JwtTokenDetector,
        mailchimp.MailchimpDetector,
        pypi_token.PypiTokenDetector,
        sendgrid.SendGridDetector,
        square_oauth.SquareOAuthDetector,
        telegram_token.TelegramBotTokenDetector,
        twilio.TwilioKeyDetector,
    )
    patterns = [*_MORE_FORMATS, *(each.pattern for detector in detectors for each in detector.denylist)]
    return re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(patterns)})[\w-]*", re.ASCII)


def _find_in_urls(text: str) -> Iterator[_Range]:
    for url in _URL.finditer(text):
        scheme = _SCHEME.search(text, max(0, url.start() - 20), url.start())
        offset = scheme.start() if scheme else url.start()
        address = text[offset : url.end()].rstrip(").,;")
        for start, end in find_secret_spans(address):
            value, is_in_path = address[start:end], address[start - 1] == "/"
            is_user = address[end : end + 1] == "@" and is_in_path
            is_ordinary = not looks_random(value) if is_user else is_in_path and _CHECKSUM.fullmatch(value)
            if len(value) >= 4 and not is_ordinary and not re.search(r"\[hidden|[{}]|%[s(]|\A\$", value):
                yield offset + start, offset + end


def _find_by_name(text: str, lower: bytes, is_code: bool, known: Container[str]) -> Iterator[_Range]:
    """Yield the values that are assigned to a name such as `password` or `token`."""
    for match in _find_matches(_ASSIGNMENT, _ASSIGNMENT_STARTS, text, lower):
        group = "quoted" if match["quoted"] else "bare"
        value = match[group]
        before = text[max(0, match.start() - _LONGEST_NAME) : match.start()]
        may_be_a_variable = group == "bare" and is_code and not (looks_random(value) and "." not in value)
        is_in_a_list = match["comma"] and not _LOOKUP.search(before)
        is_assigned = not (may_be_a_variable or is_in_a_list or match["bracket"])
        if value in known or (is_assigned and _is_credential_value(before, match["kind"].lower(), value)):
            yield match.span(group)


def _find_in_holders(text: str, lower: bytes) -> Iterator[_Range]:
    """Yield the random-looking strings in a list, wrapper or variable that is named after a credential."""
    for match in _find_matches(_HOLDER, _HOLDER_STARTS, text, lower):
        if not _METADATA_SUFFIX.search(match["rest"] or ""):
            yield from (each.span() for each in _TOKEN.finditer(text, *match.span("strings")) if looks_random(each[0]))


def _find_by_context(text: str, lower: bytes) -> Iterator[_Range]:
    patterns = [pattern for pattern, words in _CONTEXT_PATTERNS.items() if any(word in lower for word in words)]
    for match in (match for pattern in patterns for match in re.finditer(pattern, text)):
        if not _PLACEHOLDER.search(match[1]) and not _NAME_OR_FILE.fullmatch(match[1]):
            yield match.span(1)


def _is_credential_value(before: str, kind: str, value: str) -> bool:
    """Return whether a value is a credential, given the `kind` of name that it has and the text `before` that.

    `key` and `token` name many other things, so their values must also look like credentials.
    """
    if _PLACEHOLDER.search(value) or (_NAME_OR_FILE.fullmatch(value) and not looks_random(value)):
        return False
    is_for_access = kind == "key" and bool(_KEY_FOR_ACCESS.search(before))
    is_a_pass = kind == "pass" and before.endswith("_") and (_PASS_OF_AN_ACCOUNT.search(before) or not value.isalpha())
    is_short_for_password = kind in ("pw", "pwd", "psw", "pswd") and not _FOLDER_OR_NUMBER.match(value)
    if kind in ("password", "passwd", "passw", "passcode"):
        return " " not in value or not _MESSAGE.search(value)
    if kind in ("secret", "passphrase") or is_a_pass or is_short_for_password:
        return kind == "passphrase" or " " not in value
    if is_for_access or kind == "authorization":
        return " " not in value and (len(value) >= 12 or not value.replace("_", "").isalpha())
    is_generated = looks_random(value) or (kind != "key" and len(value) >= 16 and sum(map(str.isdigit, value)) >= 4)
    return bool(_TOKEN.fullmatch(value)) and is_generated and not (kind == "key" and _HEX.fullmatch(value))
