"""The one way that kernels are compiled, and the processor instructions that they share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dasktrain._kernel_cache import enable_cache

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}

#: Index with this to spare a hot loop the test for negative indices.
unsigned = np.uint64


def kernel(*writes: str, exact: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile a function that Python calls; ``writes`` names the arrays that it may change.

    All other arrays are passed read-only. A task can then run twice, and a kernel is not compiled
    again for each mixture of writable and read-only arrays that Dask hands it.

    Allocate large results outside the kernel: NumPy asks for huge pages, which are several times
    quicker to touch for the first time, and Numba does not.

    An ``exact`` kernel does its arithmetic as written, so it gives the same bits on any processor
    and wherever an element falls in an array.
    """
    options = {**_OPTIONS, "fastmath": False} if exact else _OPTIONS

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = enable_cache(numba.njit(**options)(function))
        inputs = [
            i for i, name in enumerate(inspect.signature(function).parameters) if name not in writes
        ]

        @functools.wraps(function)
        def call(*given: Any) -> Any:
            args = list(given)
            for i in inputs:
                if isinstance(value := args[i], np.ndarray) and value.flags.writeable:
                    args[i] = value = value.view()
                    value.setflags(write=False)
            return compiled(*args)

        call.dispatcher = compiled  # type: ignore[attr-defined]
        return call

    return decorate


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def exact_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``helper``, for ``exact`` kernels."""
    return numba.njit(forceinline=True, **{**_OPTIONS, "fastmath": False})(function)


def unless_one(n_outputs: int) -> int | None:
    """Pass a kernel its number of outputs, which it reads with ``1 if n is None else n``.

    None has a type of its own, so one output gets its own machine code, with no inner loop.
    """
    return None if n_outputs == 1 else n_outputs


@intrinsic
def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [args[1]]), pointer)
        shape = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], shape)
        builder.call(function, [address, word(0), word(3), word(1)])

    return numba.void(array, numba.int64), generate


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def _add_pair(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        pair, word = ir.VectorType(ir.IntType(64), 2), ir.IntType(32)
        address = builder.gep(builder.bitcast(data, pair.as_pointer()), [args[1]])
        both = builder.insert_element(pair(ir.Undefined), args[2], word(0))
        both = builder.insert_element(both, args[3], word(1))
        builder.store(builder.add(builder.load(address, align=8), both), address, align=8)

    return numba.void(array, numba.int64, numba.int64, numba.int64), generate


#: ``add_pair(array, index, a, b)`` adds to int64 elements ``2 * index`` and the next, at once.
add_pair: Callable[[np.ndarray, Any, Any, Any], None] = _add_pair
#: ``prefetch(array, offset)`` starts loading an element of a contiguous array into the cache.
prefetch: Callable[[np.ndarray, Any], None] = _prefetch
#: ``count_ones(word)`` is the number of set bits in an unsigned 64-bit word.
count_ones: Callable[[Any], int] = _count_ones
