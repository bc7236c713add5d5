"""Make a command of a script's function: the common flags, the log, signals and exit codes."""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from pipelines.job.exits import Exit, exit_code
from pipelines.job.log import Chatter, log, logging_lines
from pipelines.job.run import Job
from pipelines.job.settings import INPUT, PLACE, Memory, Number, read_config
from pipelines.job.signals import Signals

_Work = Callable[[Job], dict[str, Any]]
_EXITS = ", ".join(f"{code.value} {code.name.lower().replace('_', ' ')}" for code in Exit)


class Script(click.Command):
    """A command that logs however it ends, and exits with that way's code.

    Its context's ``obj`` is the ``Signals``.
    """

    def __init__(self, *args: Any, level: int = logging.INFO, **options: Any) -> None:
        super().__init__(*args, **options)
        self._level = level

    def main(self, args: Sequence[str] | None = None, *_: Any, **__: Any) -> Any:
        # Click's own would print outside the log, and give several failures the code 1.
        words, signals = list(map(str, sys.argv[1:] if args is None else args)), Signals()
        with logging_lines(self._level) as chatter, signals.handled():
            try:
                with self.make_context(f"python -m pipelines.{self.name}", words, obj=signals) as c:
                    self.invoke(c)
            except click.exceptions.Exit as end:  # as after --help
                sys.exit(end.exit_code)
            except (Exception, KeyboardInterrupt) as error:
                signals.hold_to_the_end()
                sys.exit(int(_explain(error, signals, chatter)))


def _explain(error: BaseException, signals: Signals, chatter: Chatter) -> Exit:
    if signals.received is not None:  # whatever else went wrong, as workers ended, came of it
        code = Exit(128 + signals.received)
        message = f"Stopped by {signals.received.name}. Run it again to resume."
    else:
        code = exit_code(error)
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    if code in (Exit.CLUSTER_FAILURE, Exit.UNEXPECTED):
        chatter.replay()
    log.error("%s", message or repr(error), exc_info=error if code is Exit.UNEXPECTED else None)
    log.error("Exit code %d: %s.", code, code.name.lower().replace("_", " "))
    return code


def script(
    output: str,
    writes: Sequence[str],
    *,
    guarded: bool = True,
    scheduler: bool = True,
    afterwards: Sequence[str] = (),
) -> Callable[[_Work], Script]:
    """Make a script of a function with click's options, which takes a ``Job`` and returns scores.

    ``output`` is the default folder, and ``writes`` names the files, the model first. No kept
    stage depends on the settings named in ``afterwards``, so changing those repeats none.
    """

    def decorate(work: _Work) -> Script:
        name = Path(inspect.getfile(work)).stem
        command = click.command(
            name,
            cls=Script,
            help=work.__globals__["__doc__"],
            epilog=f"Exit codes: 0 success, {_EXITS}. See docs/scheduling.md.",
            context_settings={"show_default": True},
        )(work)
        command.params += _common_options(output, guarded, scheduler)
        inputs = [param.name or "" for param in command.params if param.type is INPUT]

        def run(**settings: Any) -> None:
            job = Job(name, settings, writes, click.get_current_context().obj)
            job.execute(work, inputs, afterwards)

        command.callback = run
        return command

    return decorate


def _common_options(output: str, guarded: bool, scheduler: bool) -> list[click.Option]:
    options = [
        click.Option(
            ["--config"],
            type=PLACE,
            is_eager=True,
            callback=read_config,
            help="A TOML file of these settings. Flags win. Its paths are relative to it.",
        ),
        click.Option(["--output"], type=PLACE, default=output, help="A folder, or a URL."),
        click.Option(
            ["--checkpoint-dir"], type=PLACE, help="Keep progress here, and not under --output."
        ),
    ]
    if scheduler:
        options += [
            click.Option(
                ["--scheduler"], help="A Dask scheduler's address. Without this, two local workers."
            ),
            click.Option(
                ["--memory-limit"],
                type=Memory(),
                default="auto",
                help="For each local worker, as in 1GB.",
            ),
        ]
    if guarded:
        options += [
            click.Option(
                ["--refuse-worse/--no-refuse-worse"],
                default=False,
                help="Keep the outputs in place if their model scores better.",
            ),
            click.Option(
                ["--tolerance"],
                type=Number(0),
                default=0.01,
                help="How much worse is let through, as a share of the old score.",
            ),
        ]
    return options
