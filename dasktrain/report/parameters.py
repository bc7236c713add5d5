"""Keep the credentials in an estimator's ``checkpoint_dir`` out of every display."""

from __future__ import annotations

import os
from typing import Any

from dasktrain.urls import redact_url


class SecretUrl(str):
    """A URL whose ``repr`` is redacted. In every other respect it is the original string."""

    def __repr__(self) -> str:
        return repr(redact_url(self))


class RedactedParametersMixin:
    """scikit-learn prints ``repr`` of what ``get_params`` returns, also for a Pipeline's steps."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the estimator's parameters by name, as scikit-learn's estimators do."""
        params = super().get_params(deep)  # type: ignore[misc]
        url = params.get("checkpoint_dir")
        # ``clone`` requires that a value comes back as the object that the constructor was given.
        is_plain_url = isinstance(url, str | os.PathLike) and not isinstance(url, SecretUrl)
        if is_plain_url and redact_url(url) != os.fspath(url):
            params["checkpoint_dir"] = SecretUrl(os.fspath(url))
        return params
