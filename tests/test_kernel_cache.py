"""Compiled kernels are cached by the build. A new dispatcher stands for a new process."""

import errno
import sys

import numba
import pytest

from dasktrain import _kernel_cache

INCREMENT = 1  # Numba freezes it into the machine code, as it does a helper from another file


def add_increment(value):
    return value + INCREMENT


def run_kernel(value=1):
    """Return the result, and whether the code came from the cache."""
    dispatcher = _kernel_cache.enable_cache(numba.njit(add_increment))
    return dispatcher(value), bool(dispatcher.stats.cache_hits)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_each_build_has_its_own_code_and_stale_ones_are_removed(cache_directory, monkeypatch):
    for build in range(4):
        monkeypatch.setattr(_kernel_cache, "BUILD", str(build))
        monkeypatch.setattr(sys.modules[__name__], "INCREMENT", build)
        assert [run_kernel(), run_kernel()] == [(1 + build, False), (1 + build, True)]
    assert len(list_files(cache_directory)) == 2


def test_each_signature_has_its_own_code():
    results = [run_kernel(value) for value in (1, 0.5, 1, 0.5)]
    assert results == [(2, False), (1.5, False), (2, True), (1.5, True)]


def test_a_corrupt_file_is_replaced(cache_directory):
    run_kernel()
    (path,) = list_files(cache_directory)
    content = path.read_bytes()
    for corrupt in (b"", content[:100], content[:1000] + bytes(100) + content[1100:] + b"."):
        path.write_bytes(corrupt)
        assert [run_kernel(), run_kernel()] == [(2, False), (2, True)]


@pytest.mark.parametrize("failing_function", ["os.makedirs", "pathlib.Path.write_bytes"])
def test_an_unwritable_cache_is_no_error(cache_directory, monkeypatch, failing_function):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(failing_function, raise_disk_full)
        assert run_kernel() == (2, False)
    assert list_files(cache_directory) == []
