"""gensim, which builds on no Python that dasktrain supports, in an interpreter of its own.

``python -m pipelines.benchmarks.gensim_peer`` installs it in a virtual environment inside the
active one. GENSIM_PYTHON names the interpreter to base that on, if the search finds none.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

VERSIONS = ("3.13", "3.12", "3.11")
MISSING_REASON = (
    f"gensim needs Python {' or '.join(VERSIONS)}: install one, or set GENSIM_PYTHON to its path, "
    "and run `make gensim`"
)
_ENVIRONMENT = Path(sys.prefix, "gensim")
_PYTHON = _ENVIRONMENT / "bin" / "python"
_INSTALLED_MARKER = _ENVIRONMENT / ".installed"


def is_installed() -> bool:
    return _INSTALLED_MARKER.exists() and _PYTHON.exists()


def find_interpreter() -> str | None:
    """Return a Python that gensim supports: GENSIM_PYTHON, or one that PATH, pyenv or uv has."""
    if configured := os.environ.get("GENSIM_PYTHON"):
        return configured
    for version in VERSIONS:
        for command in (
            [f"python{version}", "-c", "import ensurepip, sys; print(sys.executable)"],
            ["pyenv", "whence", "--path", f"python{version}"],
            ["uv", "python", "find", "--no-project", version],
        ):
            with suppress(OSError, subprocess.CalledProcessError):
                output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                return output.splitlines()[-1]
    return None


def install_gensim() -> None:
    if is_installed():
        return
    if (interpreter := find_interpreter()) is None:
        sys.exit(MISSING_REASON)
    subprocess.run([interpreter, "-m", "venv", "--clear", _ENVIRONMENT], check=True)
    subprocess.run([_PYTHON, "-m", "pip", "install", "--quiet", "gensim>=4.4"], check=True)
    _INSTALLED_MARKER.touch()


@contextmanager
def start_gensim() -> Iterator[Callable[..., Any]]:
    """Yield ``call(function_name, *args, **options)``, for the functions of gensim_server.py."""
    if not is_installed():
        raise ModuleNotFoundError(MISSING_REASON, name="gensim")
    command: list[str | Path] = [_PYTHON, "-I", Path(__file__).with_name("gensim_server.py")]
    process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def receive_result() -> Any:
        try:
            return pickle.load(process.stdout)
        except EOFError:
            raise RuntimeError("gensim's process failed; see its standard error.") from None

    def call_function(function: str, /, *args: Any, **options: Any) -> Any:
        pickle.dump((function, args, options), process.stdin)
        process.stdin.flush()
        return receive_result()

    with process:
        try:
            receive_result()  # so that no benchmark times the import
            yield call_function
        finally:
            process.kill()  # forked workers may hold its standard input open


if __name__ == "__main__":
    install_gensim()
