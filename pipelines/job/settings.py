"""Settings from flags, or from a TOML file whose keys are the flags' names."""

from __future__ import annotations

import difflib
import math
import os
import re
import tomllib
from typing import Any

import click
import fsspec
from dask.utils import parse_bytes

from dasktrain.urls import register_secrets
from pipelines.job.exits import SettingsError

_SMALLEST_WORKER = "500MB"  # the libraries alone take over half of this


class Location(click.ParamType):
    """A path, made absolute, or an fsspec URL."""

    name = "path"

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        if not (text := os.fspath(value)):
            self.fail("It is empty.", param, ctx)
        if "://" not in text:
            return os.path.abspath(os.path.expanduser(text))
        register_secrets(text)
        if re.search(r"\bs3a?://[^/]*:.*@", text):
            advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            self.fail(f"An S3 URL takes no credentials. {advice}", param, ctx)
        try:
            for part in text.split("::"):
                fsspec.get_filesystem_class(part.partition("://")[0] if "://" in part else "file")
        except (ValueError, ImportError) as error:
            self.fail(str(error), param, ctx)
        return text


class Number(click.FloatRange):
    """A finite number in a range."""

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return float(number)


class Memory(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: Any, ctx: Any) -> str:
        try:
            if value == "auto" or parse_bytes(value) >= parse_bytes(_SMALLEST_WORKER):
                return str(value)
        except ValueError:
            pass
        self.fail(
            f"{value!r} is neither auto nor a size of {_SMALLEST_WORKER} or more.", param, ctx
        )


#: Files that a run reads. When they change, its finished stages no longer count.
INPUT = Location()
PLACE = Location()
POSITIVE = Number(0, min_open=True)
SHARE = Number(0, 1, min_open=True, max_open=True)
SEED = click.IntRange(0, 2**32 - 1)


def read_config(ctx: click.Context, own: click.Parameter, url: str | None) -> str | None:
    """Make a file's settings the command's defaults, so that flags win."""
    if url is None:
        return None
    try:
        with fsspec.open(url, "rb") as file:
            table = tomllib.loads(file.read().decode("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"--config {url} cannot be read: {error}") from error
    params = {param.name or "": param for param in ctx.command.params if param is not own}
    ctx.default_map = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        name = name if name in params else name.lower()
        if name not in params:
            keys = [each.replace("_", "-") for each in params]
            near = difflib.get_close_matches(key, keys, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(keys)}."
            raise SettingsError(f"{url} has an unknown key, {key!r}. {hint}")
        if name in ctx.default_map:
            raise SettingsError(f"{url} sets {key!r} twice.")
        try:
            ctx.default_map[name] = _checked(value, params[name], url.rpartition("/")[0])
        except click.BadParameter as error:
            raise SettingsError(f"{url} has a wrong value for {key!r}: {error.message}") from error
    return url


def _checked(value: Any, param: click.Parameter, folder: str) -> Any:
    if param.multiple or param.nargs == -1:
        values = value if isinstance(value, list) else [value]
        return [_checked_one(each, param.type, folder) for each in values]
    return _checked_one(value, param.type, folder)


def _checked_one(value: Any, kind: click.ParamType, folder: str) -> Any:
    """Click alone would take 2.5 for the whole number 2, and true for 1."""
    wanted: tuple[str, tuple[type, ...]] = ("a string", (str,))
    if isinstance(kind, click.types.BoolParamType):
        wanted = "true or false", (bool,)
    elif isinstance(kind, click.types.IntParamType):
        wanted = "a whole number", (int,)
    elif isinstance(kind, click.types.FloatParamType):
        wanted = "a number", (int, float)
    if type(value) not in wanted[1]:
        raise click.BadParameter(f"{value!r} is not {wanted[0]}.")
    if isinstance(kind, Location) and value and "://" not in value and value[0] not in "/~":
        value = _joined(folder, value)
    return kind.convert(value, None, None)


def _joined(folder: str, path: str) -> str:
    scheme, mark, rest = folder.rpartition("://")
    return scheme + mark + os.path.normpath(f"{rest}/{path}")
