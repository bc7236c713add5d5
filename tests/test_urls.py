"""Credentials in URLs reach no model file, display, log or error."""

import traceback

import pytest

from dasktrain import urls
from dasktrain.urls import is_redacted, redact_errors, redact_text, redact_url


@pytest.fixture(autouse=True)
def _isolate_registered_secrets(monkeypatch):
    monkeypatch.setattr(urls, "_registered_secrets", set())


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ftp://ann:hunter2@host:21/a", "ftp://***@host:21/a"),
        ("ftp://ann@mail.org:hunter2@host/a", "ftp://***@host/a"),
        ("s3://KEY:hu/nt?e#r@2@bucket/a@b", "s3://***@bucket/a@b"),
        ("sftp://ann:1234@[::1]/a", "sftp://***@[::1]/a"),
        ("https://hunter2@host/a", "https://***@host/a"),
        ("https://host/a.gz?Expires=1&Signature=hunter2", "https://host/a.gz?***"),
        ("https://host/a?hunter2", "https://host/a?***"),
        ("https://host/a#access_token=hunter2", "https://host/a?***"),
        ("abfs://box@account/a?sv=1&sig=hunter2", "abfs://box@account/a?***"),
        ("simplecache::ftp://ann:hun::ter2@host/a", "simplecache::ftp://***@host/a"),
        ("zip://*.csv::https://ann:hunter2@host/a?b=c", "zip://*.csv::https://***@host/a?***"),
    ],
)
def test_credentials_are_redacted(url, expected):
    assert redact_url(url) == redact_url(expected) == expected
    assert is_redacted(expected)
    assert not is_redacted(url)
    assert redact_text(f"Cannot open '{url}': {url}.") == f"Cannot open '{expected}': {expected}."


@pytest.mark.parametrize(
    "url",
    [
        "logs/a:b@c?d=e",
        r"C:\logs\a@b.csv",
        "file://C:/logs/a@b.csv",
        "s3://bucket/part-?/day=1/a@b.csv",
        "http://host:8080/@ann/a.csv",
        "http://[::1]:8080/@ann/a.csv",
        "sftp://ann@host/a",
        "github://org:repository@main/a.csv",
        "tcp://127.0.0.1:8786",
    ],
)
def test_a_url_without_credentials_is_unchanged(url):
    assert redact_url(url) == redact_text(url) == url


class UrlError(OSError):
    def __str__(self):
        return f"403 for {self.url}"


def test_errors_and_their_causes_are_redacted():
    url = "ftp://ann:open%20sesame@host/a"
    client_error = UrlError()
    client_error.url = url

    def raise_chain():
        try:
            raise client_error from ValueError("bad password 'open sesame'")
        except UrlError as error:
            raise FileNotFoundError(2, "No such file", url.removeprefix("ftp://")) from error

    with pytest.raises(FileNotFoundError, match="host/a") as chained, redact_errors(url):
        raise_chain()
    with pytest.raises(OSError, match="UrlError: 403") as replaced, redact_errors(url):
        raise client_error
    assert replaced.value.__context__ is None
    for error in (chained.value, replaced.value):
        messages = [line for line in traceback.format_exception(error) if not line.startswith(" ")]
        assert "bad password" in "".join(messages)
        assert "sesame" not in "".join(messages) + repr(error)
