"""The solvers by name: what each can take, and which suits the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dasktrain.linear.data import Data
from dasktrain.linear.solvers import admm, consensus, dual, lbfgs, newton, newton_cg
from dasktrain.linear.solvers.problem import Iterate, Problem
from dasktrain.linear.solvers.rotation import RotatedPenalty
from dasktrain.losses import Kind
from dasktrain.runtime import Scope

#: The most coefficients for which ``solver="newton"`` forms the whole Hessian: 128 MiB of it.
MAX_HESSIAN_SIDE = 4096
# "auto" does so up to this many. For other losses than least squares it starts that way only if
# a Hessian costs few passes over the rows, or is a matter of so many values' worth of work.
_AUTO_SIDE, _CHEAP_PASSES, _CHEAP_VALUES = 2048, 20, 1e8
# From this many coefficients, a round is costly enough that saving a few matters most.
_WIDE = 500_000
_LBFGS_ROUNDS = 100


@dataclass(frozen=True)
class Solver:
    solve: Callable[..., Iterator[Iterate]]
    takes_hinge: bool = False
    takes_l1: bool = True


def _newton(scope: Scope, data: Data, problem: Problem, *args: Any) -> Iterator[Iterate]:
    is_whole = count_coefficients(data) <= MAX_HESSIAN_SIDE
    is_whole = is_whole and not isinstance(problem.penalty, RotatedPenalty)
    return (newton if is_whole else newton_cg).solve(scope, data, problem, *args)


def resolves_collinearity(solver: str, data: Data, problem: Problem) -> bool:
    """Say whether a solver needs no rotation, as it is as accurate as a QR factorisation."""
    is_whole = solver == "newton" and count_coefficients(data) <= MAX_HESSIAN_SIDE
    return is_whole and problem.loss.kind == Kind.SQUARED and not problem.penalty.l1


def _dual(scope: Scope, data: Data, *args: Any) -> Iterator[Iterate]:
    return consensus.solve(dual.METHOD, scope, replace(data, on_gpus=None), *args)


#: The solvers whose passes over the rows are all on a GPU. Newton's Hessians are not.
GPU_SOLVERS = ("lbfgs", "owlqn", "admm")
SOLVERS = {
    "lbfgs": Solver(lbfgs.solve, takes_l1=False),
    "owlqn": Solver(lbfgs.solve),
    "newton": Solver(_newton),
    "admm": Solver(partial(consensus.solve, admm.METHOD)),
    "dual": Solver(_dual, takes_hinge=True),
}


def require_fit(name: str, kind: Kind, has_l1: bool) -> None:
    """Refuse a loss or penalty that the named solver cannot take."""

    def takes(solver: Solver) -> bool:
        return (solver.takes_hinge or kind != Kind.HINGE) and (solver.takes_l1 or not has_l1)

    if name != "auto" and not takes(solver := SOLVERS[name]):
        what = "an L1 penalty"
        if kind == Kind.HINGE and not solver.takes_hinge:
            what = "the hinge loss, which is not smooth"
        others = ["auto", *(other for other, each in SOLVERS.items() if takes(each))]
        raise ValueError(
            f"solver={name!r} cannot take {what}. Use {' or '.join(map(repr, others))}."
        )


def count_coefficients(data: Data) -> int:
    return (data.columns.members.count + 1) * data.n_outputs


def pick(data: Data, problem: Problem) -> tuple[str, str]:
    """Return the solver to start with, and the reason in a few words."""
    kind, size, penalty = problem.loss.kind, count_coefficients(data), problem.penalty
    if kind == Kind.HINGE:
        return "dual", "the hinge loss"
    exact = kind == Kind.SQUARED and not penalty.l1
    if size <= (_AUTO_SIDE if exact else _AUTO_SIDE // 2) and (exact or _is_cheap(data, kind)):
        return "newton", f"only {size:,} coefficients"
    if penalty.l1:
        return "owlqn", f"an L1 penalty on {size:,} coefficients"
    if penalty.l2 and data.columns.members.count >= _WIDE and data.on_gpus is None:
        return "dual", f"{data.columns.members.count:,} columns"
    return "lbfgs", f"{size:,} coefficients"


def _is_cheap(data: Data, kind: Kind) -> bool:
    """Estimate the cost of a whole Hessian, from measured speeds of its dense and sparse forms."""
    n_rows, width = data.shards.n_rows, data.columns.members.count + 1
    per_row = 1 + data.columns.total_count / data.weight_sum
    passes = 2 + min(per_row / 4, width**2 / per_row / 12)
    passes *= (data.n_outputs + 1) / 2 if kind == Kind.SOFTMAX else 1
    passes *= 1 if kind == Kind.SQUARED else newton.sample_size(data) / n_rows
    work = passes * max(n_rows, 1000) * per_row * data.n_outputs
    return passes <= _CHEAP_PASSES or (work <= _CHEAP_VALUES and data.n_outputs <= 30)


def successor(solver: str, gaps: list[float], data: Data, problem: Problem) -> str | None:
    """Return the solver that should take over from one that "auto" picked, given its gaps so far.

    Dual coordinate descent gains the most in its first rounds, but crawls where frequent columns
    are correlated. L-BFGS takes hundreds of iterations where they are nearly collinear.
    """
    if solver == "dual" and problem.loss.kind != Kind.HINGE:
        return "lbfgs" if len(gaps) > 5 and gaps[-1] > gaps[-5] / 3 else None
    if solver in ("lbfgs", "owlqn") and len(gaps) >= _LBFGS_ROUNDS:
        return "newton" if count_coefficients(data) <= _AUTO_SIDE else None
    return None
