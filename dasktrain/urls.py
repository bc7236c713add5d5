"""Redact the credentials that URLs carry: passwords, access tokens and signed query strings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

REDACTED = "***"

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*+://"
_CHAIN_SEPARATOR = re.compile(rf"::(?={_SCHEME})")
# A URL in a message ends at whitespace, less any closing punctuation.
_URL_IN_TEXT = re.compile(
    r"""(?<![A-Za-z0-9+.-])[A-Za-z0-9+.-]++://(?:\S*[^\s'"`)\]>,.:;])?""", re.ASCII
)
# A password may hold an unescaped "/", "?", "#" or "@". "host:8080/a@b" has a port and no password.
_USER_AND_PASSWORD = re.compile(r"[^/?#:\[]*:(?!\d+(?:[/?#]|$))[^@]*(?:@[^/?#@]*)*(?=@)")
_USER = re.compile(r"[^/?#]+(?=@)")
# Outside HTTP a "?" is a glob's wildcard, unless a parameter follows it.
_HTTP_QUERY = re.compile(r"(?:\?|#(?=[\w.-]+=))(.+)", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?([\w.%-]+=.*)", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"(?i)(?:sig|token|key|secret|pass|credential|auth)[\w-]*=([^&]+)")
# In these schemes, what precedes an "@" is a directory, a repository or a revision.
_SCHEMES_WITHOUT_USER = {"file", "local", "git", "github", "hf", "zip", "tar"}
# In these, a name without a password is a login or a container. Elsewhere it may be a token.
_SCHEMES_WITH_PUBLIC_USER = {
    *("ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"),
    *("abfs", "abfss", "az", "wasb", "wasbs", "oci"),
}
# A shorter part of a credential would match unrelated text.
_MIN_SECRET_LENGTH = 6

_registered_secrets: set[str] = set()


def redact_url(url: str | os.PathLike[str]) -> str:
    """Return a path or a chained fsspec URL with ``***`` for its credentials and query string.

    >>> redact_url("simplecache::ftp://ann:pass/word@host/a.csv")
    'simplecache::ftp://***@host/a.csv'
    >>> redact_url("https://host/a.csv.gz?X-Amz-Signature=f00d")
    'https://host/a.csv.gz?***'
    """
    return "::".join(_split_secrets(link)[0] for link in _CHAIN_SEPARATOR.split(os.fspath(url)))


def is_redacted(url: str | os.PathLike[str]) -> bool:
    """Return whether ``redact_url`` has removed credentials from ``url``."""
    text = os.fspath(url)
    return "://" in text and any(mark in text for mark in (f"://{REDACTED}@", f"?{REDACTED}"))


def register_secrets(url: str | os.PathLike[str]) -> None:
    """Make ``redact_text`` remove the credentials of ``url`` in this process, even outside a URL.

    Storage clients quote URLs without their scheme, and passwords on their own.
    """
    for link in _CHAIN_SEPARATOR.split(os.fspath(url)):
        _, user_info, query = _split_secrets(link)
        password = user_info.split(":", 1)[-1]
        # urllib takes what precedes a "/" in a password for a port, and quotes it in its error.
        secrets = [user_info, password, re.split("[/?#]", password)[0]]
        secrets += _SECRET_PARAMETER.findall(query)
        _registered_secrets.update(
            spelling
            for secret in secrets
            for spelling in (secret, unquote(secret))
            if len(spelling) >= _MIN_SECRET_LENGTH
        )


def redact_text(text: str) -> str:
    """Return a message with its URLs redacted, and without any registered secret.

    >>> redact_text("Cannot open 'https://ghp_abc@host/a.csv?sig=f00d'.")
    "Cannot open 'https://***@host/a.csv?***'."
    """
    for secret in sorted(_registered_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text) if "://" in text else text


@contextmanager
def redact_errors(*urls: str | os.PathLike[str]) -> Iterator[None]:
    """Remove credentials from any exception that leaves the block, and from its chained causes.

    Wrap every call that hands ``urls`` to fsspec. The exception keeps its type where its message
    can be rewritten, and otherwise becomes its nearest built-in base class.
    """
    for url in urls:
        register_secrets(url)
    try:
        yield
    except Exception as error:
        redacted = _redact_exception(error, {})
        if redacted is error:
            raise
        try:
            raise redacted from redacted.__cause__
        finally:
            redacted.__context__ = None  # raising has set it to the unredacted exception


def _split_secrets(link: str) -> tuple[str, str, str]:
    """Return one link of a URL chain in redacted form, then its user information and its query."""
    prefix, separator, rest = link.partition("://")
    if not separator:
        return link, "", ""
    scheme = prefix.rpartition("::")[2].lower()
    user_info = query = ""
    if scheme not in _SCHEMES_WITHOUT_USER:
        match = _USER_AND_PASSWORD.match(rest)
        if not match and scheme not in _SCHEMES_WITH_PUBLIC_USER:
            match = _USER.match(rest)
        if match:
            user_info, rest = match[0], REDACTED + rest[match.end() :]
    pattern = _HTTP_QUERY if scheme in ("http", "https") else _OTHER_QUERY
    if scheme not in ("file", "local") and (match := pattern.search(rest)):
        query, rest = match[1], f"{rest[: match.start()]}?{REDACTED}"
    # The path of a proxy's URL may be another URL.
    return f"{prefix}://{redact_url(rest)}", user_info, query


def _redact_exception(error: BaseException, visited: dict[int, BaseException]) -> BaseException:
    """Redact ``error`` in place and return it, or return a replacement."""
    if id(error) in visited:
        return visited[id(error)]
    result = error
    if _has_secret(error):
        message = redact_text(str(error))
        error.args = tuple(map(_redact_value, error.args))
        for name in ("filename", "filename2", "strerror", "message"):
            if _has_secret(value := getattr(error, name, None)):
                setattr(error, name, _redact_value(value))
        if _has_secret(error):
            base = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
            result = base(f"{type(error).__name__}: {message}").with_traceback(error.__traceback__)
    visited[id(error)] = result
    if hasattr(error, "__notes__"):
        result.__notes__ = [redact_text(note) for note in error.__notes__]
    suppress_context = error.__suppress_context__
    result.__cause__, result.__context__ = (
        None if chained is None else _redact_exception(chained, visited)
        for chained in (error.__cause__, error.__context__)
    )
    result.__suppress_context__ = suppress_context
    return result


def _has_secret(value: object) -> bool:
    return any(redact_text(text) != text for text in (str(value), repr(value)))


def _redact_value(value: object) -> object:
    return redact_text(str(value)) if _has_secret(value) else value
