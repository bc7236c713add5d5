"""``Job``: one run of a script, from taking the output folder to replacing what is in it."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from types import SimpleNamespace
from typing import IO, Any, TypeVar

from dask.distributed import Client

import dasktrain as dt
from dasktrain._build import BUILD
from pipelines.job import guard
from pipelines.job.cluster import connected, workers_share
from pipelines.job.exits import BusyError, RefusedError, SettingsError, StorageError
from pipelines.job.inputs import list_files
from pipelines.job.lock import lock_for
from pipelines.job.log import log
from pipelines.job.outputs import RECORD, Outputs, plain
from pipelines.job.places import Place
from pipelines.job.signals import Signals
from pipelines.job.state import State, digest, save_model

_Result = TypeVar("_Result")

_LIBRARIES = ("dask", "distributed", "numba", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")
# These change where a run happens and what it accepts, but not what it computes.
_OPERATIONAL = {
    "checkpoint_dir",
    "config",
    "memory_limit",
    "output",
    "refuse_worse",
    "scheduler",
    "tolerance",
}


class Job:
    """What a script's function is given. It writes every one of its outputs, and returns scores.

    ``settings`` has an attribute for each flag, and ``inputs`` the files that each one names.
    """

    def __init__(
        self, name: str, settings: dict[str, Any], outputs: Sequence[str], signals: Signals
    ) -> None:
        self.name, self.settings, self._signals = name, SimpleNamespace(**settings), signals
        self.inputs: dict[str, list[dict[str, Any]]] = {}
        self._outputs = Outputs(Place(settings["output"]), outputs)
        self._lock = lock_for(self._outputs.folder)
        self._started, self._started_at = time.perf_counter(), _now()
        self._seconds: dict[str, float] = {}
        self._reused: list[str] = []
        self._threads: list[int] = []
        self._comparison: dict[str, Any] | None = None

    @contextmanager
    def cluster(self) -> Iterator[Client]:
        """Make a client active: that of ``--scheduler``, or of two new local workers."""
        where = {k: v for k, v in vars(self.settings).items() if k in ("scheduler", "memory_limit")}
        with connected(self._signals, **where) as client:
            self._threads = list(client.nthreads().values())
            log.info("Cluster: %d workers, %d threads.", len(self._threads), sum(self._threads))
            yield client

    @property
    def checkpoint_dir(self) -> str:
        """The ``checkpoint_dir`` for every fit."""
        return self.state.fits.url

    def shared_scratch(self, client: Client) -> Place | None:
        """Return a folder for the workers' files, or None if they do not all reach it."""
        return self.state.scratch if workers_share(client, self.state.scratch) else None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Log and time a step."""
        self._signals.check()
        log.info("%s: started", name)
        start = time.perf_counter()
        yield
        self._seconds[name] = round(time.perf_counter() - start, 3)
        log.info("%s: done in %.1f s", name, self._seconds[name])

    def undisturbed(self) -> AbstractContextManager[None]:
        """Hold signals until the stage has ended, as while storing what a fit has returned."""
        return self._signals.held()

    def recall(self, name: str) -> Any:
        """Return a stage's result from an unfinished run on the same data and settings, or None."""
        if (found := self.state.recall(name)) is not None:
            log.info("%s: reused from an earlier run", name)
            self._reused.append(name)
        return found

    def once(self, name: str, make: Callable[[], _Result]) -> _Result:
        """Run a stage that returns a fitted model or a dict, unless an earlier run finished it."""
        if (result := self.recall(name)) is None:
            with self.stage(name):
                result = make()
                with self.undisturbed():  # a fit that has ended has no checkpoint
                    self.state.keep(name, result)
            self._signals.check()
        return result

    def guard(
        self,
        scores: Mapping[str, Any],
        better: Mapping[str, int],
        rescore: guard.Rescore | None = None,
        alike: Sequence[str] = (),
    ) -> None:
        """With ``--refuse-worse``, end the run if the first output in place scores better.

        ``better`` names the scores to judge by, in order of preference. The old model's come from
        ``rescore`` or else from its record, provided that the settings named in ``alike`` are.
        """
        if not self.settings.refuse_worse:
            return
        with self.stage("guard"):
            place = self._outputs.folder / self._outputs.names[0]
            if (rival := guard.find_rival(place, self._previous)) is not None:
                settings = {name: plain(getattr(self.settings, name)) for name in alike}
                old = guard.rival_scores(rival, rescore, settings)
                self._comparison = guard.compare(scores, *old, better, self.settings.tolerance)

    def draft(self, name: str) -> str:
        """Return the URL to write an output to. It takes its place when the run succeeds."""
        return (self._outputs.drafts / name).url

    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open an output's draft."""
        return (self._outputs.drafts / name).writing()

    def save(self, model: Any, report: dt.Report) -> None:
        """Write ``model.dt`` and ``report.html``."""
        save_model(model, self._outputs.drafts / "model.dt")
        report.to_html(self.draft("report.html"))

    def execute(
        self,
        work: Callable[[Job], dict[str, Any]],
        inputs: Sequence[str],
        afterwards: Sequence[str],
    ) -> None:
        """Run a script's function. Both lists name settings: see ``INPUT`` and ``script``."""
        log.info("%s started, with dasktrain %s.", self.name, dt.__version__)
        with _writable("--output", self._outputs.folder):
            self._lock.acquire()
        try:
            self._prepare(inputs, afterwards)
            self._publish(work(self))
        except RefusedError:
            _tidy(self.state.drop_all_but_stages)
            raise
        finally:
            with self._signals.held():
                _tidy(self._lock.release)

    def _prepare(self, inputs: Sequence[str], afterwards: Sequence[str]) -> None:
        settings, folder = vars(self.settings), self._outputs.folder
        with self._signals.held():
            if self._outputs.settle():
                log.warning("The last run ended while it replaced the outputs. They are now whole.")
        self._previous = self._outputs.read_record()
        if self._previous is not None and self._previous["script"] != self.name:
            raise SettingsError(
                f"{folder} holds the outputs of {self._previous['script']}. Give another --output."
            )
        outputs = [folder / name for name in (*self._outputs.names, RECORD)]
        for name in inputs:
            urls = [settings[name]] if isinstance(settings[name], str) else settings[name] or ()
            self.inputs[name] = list_files(urls, outputs)
        ignored = _OPERATIONAL.union(afterwards)
        deciding = {name: value for name, value in settings.items() if name not in ignored}
        files = {name: found for name, found in self.inputs.items() if name not in ignored}
        key = digest([self.name, BUILD, plain(deciding), files])
        self.state = State(self.name, folder, self.settings.checkpoint_dir, key)
        with _writable("--checkpoint-dir", self.state.stages):
            (self.state.stages / "settings").write_json(plain(deciding))
        _tidy(self.state.drop_old_scratch)

    def _publish(self, scores: dict[str, Any]) -> None:
        self._signals.check()
        if not self._lock.is_held():
            raise BusyError(f"Another run has taken over {self._outputs.folder}.")
        # From here the run succeeds: a signal would leave less than finishing does.
        self._signals.hold_to_the_end()
        self._outputs.seal(self._record(scores))
        self._outputs.settle()
        _tidy(self.state.drop)
        log.info(
            "Wrote %s and %s in %s", ", ".join(self._outputs.names), RECORD, self._outputs.folder
        )

    def _record(self, scores: dict[str, Any]) -> dict[str, Any]:
        versions = {"dasktrain": dt.__version__, "python": platform.python_version()}
        return {
            "script": self.name,
            "started": self._started_at,
            "finished": _now(),
            "settings": dict(sorted(vars(self.settings).items())),
            "versions": versions | {name: version(name) for name in _LIBRARIES},
            "cluster": {"workers": len(self._threads), "threads": sum(self._threads)},
            "scores": scores,
            "guard": self._comparison,
            "seconds": self._seconds | {"total": round(time.perf_counter() - self._started, 3)},
            "reused": self._reused,
            "inputs": self.inputs,
        }


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@contextmanager
def _writable(flag: str, folder: Place) -> Iterator[None]:
    """A missing bucket or a lack of permission is the settings' fault, unlike a full disk."""
    try:
        yield
    except (OSError, StorageError) as error:
        cause = error.__cause__ if isinstance(error, StorageError) else error
        if isinstance(
            cause, PermissionError | FileNotFoundError | FileExistsError | NotADirectoryError
        ):
            raise SettingsError(f"{flag}: {folder} cannot be written: {cause}") from error
        raise


def _tidy(clean: Callable[[], None]) -> None:
    try:
        clean()
    except Exception as error:  # each store has its own, and none may change how the run ends
        log.warning("Some files were left for the next run to remove: %s", error)
