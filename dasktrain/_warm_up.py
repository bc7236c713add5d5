"""Load, in a new worker's background thread, the modules and kernels that its peers have loaded.

That takes seconds, or much longer with no kernel cache. Inside a task, the whole fit would wait.
This module imports nothing heavy, because workers unpickle its functions on their event loop.
"""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

#: Pickled argument types by (module, kernel name, their repr). A module alone has empty strings.
Manifest = dict[tuple[str, str, str], bytes]

_INPUT_MODULES = ("dask.array", "dask.dataframe", "sparse")
_attempted: set[tuple[str, str, str]] = set()
_loading = threading.Lock()


def warm_up_workers(call_on_workers: Callable[..., dict[str, Any]]) -> set[str]:
    """Start the loading on every worker, and return those that have nothing left to load."""
    manifest: Manifest = {}
    for result in call_on_workers(list_loaded_code).values():
        manifest |= result if isinstance(result, dict) else {}
    is_loading = call_on_workers(start_loading, manifest)
    return {address for address, result in is_loading.items() if result is not True}


def list_loaded_code() -> Manifest:
    manifest: Manifest = {}
    for module_name, module in sys.modules.copy().items():
        if module_name in _INPUT_MODULES or module_name.startswith("dasktrain."):
            manifest[module_name, "", ""] = b""
            for name, value in vars(module).copy().items():
                if isinstance(value, FunctionType) and value.__module__ == module_name:
                    for types in getattr(vars(value).get("dispatcher"), "signatures", ()):
                        manifest[module_name, name, repr(types)] = pickle.dumps(types)
    return manifest


def start_loading(manifest: Manifest) -> bool:
    """Start a thread that loads what this process lacks. Return whether one is running."""
    if _loading.locked():
        return True
    if not (missing := manifest.keys() - list_loaded_code().keys() - _attempted):
        return False
    _loading.acquire()
    _attempted.update(missing)
    entries = {key: manifest[key] for key in sorted(missing)}
    threading.Thread(target=_load, args=[entries], name="dasktrain-warm-up", daemon=True).start()
    return True


def _load(manifest: Manifest) -> None:
    for (module_name, name, _), types in manifest.items():
        with suppress(Exception):  # a task that needs this will raise the error itself
            module = import_module(module_name)
            if name:
                getattr(module, name).dispatcher.compile(pickle.loads(types))
    _loading.release()
