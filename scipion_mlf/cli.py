"""The `scipion-mlf` command: one subcommand per job, with a flag for each of its options."""

from __future__ import annotations

import argparse
import io
import logging
import os
import signal
import socket
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any, Callable, NoReturn, Sequence

from .api.runner import run_job
from .blas import select_blas_kernels
from .errors import ERROR_PREFIX, InputError
from .io.files import require_writable
from .options import JOBS, Classify2dOptions, ConvertOptions, DemoOptions, Option, Options
from .ranks import get_world_communicator, join_world, read_launch, run_once
from .version import __version__

log = logging.getLogger(__name__)

_CHECK_GPU_HELP = "Compare a GPU's results with the CPU's, and measure its speed."
_SERIAL_JOBS = ("compare", "convert", "fit-residues", "postprocess", "select")
# Lets rank 0 abort first, so that an error that occurs on all ranks is reported once.
_ERROR_REPORT_DELAY_SECONDS = 3


class _Parser(argparse.ArgumentParser):
    """Reports a usage error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="scipion-mlf", description="Classify cryo-EM particles into structural states."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="job", metavar="JOB", required=True)
    for job_name, options_class in JOBS.items():
        summary = options_class.__doc__
        # Abbreviated flags would stop working whenever an option is added.
        subparser = subparsers.add_parser(
            job_name, help=summary, description=summary, allow_abbrev=False
        )
        _add_job_arguments(subparser, options_class)
    subparser = subparsers.add_parser(
        "check-gpu", help=_CHECK_GPU_HELP, description=_CHECK_GPU_HELP
    )
    subparser.add_argument(
        "--gpu", metavar="N", nargs="+", default=[0], help="GPU IDs. Default: 0."
    )
    return parser


def _add_job_arguments(parser: argparse.ArgumentParser, options_class: type[Options]) -> None:
    if job_input := options_class.job_input:
        nargs: Any = "+" if job_input.is_repeated else 1
        parser.add_argument("inputs", metavar=job_input.metavar, nargs=nargs, help=job_input.help)
    output_help = options_class.output_help
    if issubclass(options_class, ConvertOptions):
        parser.add_argument("out", metavar="OUT", help=output_help)
    else:
        default = DemoOptions.default_output if options_class is DemoOptions else None
        parser.add_argument(
            "--out", metavar="DIR", default=default, required=not default, help=output_help
        )
    for option in options_class.get_declarations():
        parser.add_argument(option.flag, default=argparse.SUPPRESS, **_get_flag_settings(option))


def _get_flag_settings(option: Option) -> dict[str, Any]:
    settings: dict[str, Any] = {"help": f"{option.label}. {option.description}".replace("%", "%%")}
    if option.value_type is bool:
        return {**settings, "action": "store_true"}
    if option.arity == "many":
        settings.update(action="extend", nargs="+")
    elif option.component_names:
        settings.update(nargs=len(option.component_names))
    return {**settings, "metavar": option.metavar}


def _raise_interrupt(signal_number: int, frame: object) -> NoReturn:
    """Handle a scheduler's SIGTERM like Ctrl-C, so that partial files are removed."""
    raise KeyboardInterrupt(signal_number)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, by default the process's arguments; return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does; ASCII has no Å
    select_blas_kernels()
    options = vars(build_parser().parse_args(argv))
    signal.signal(signal.SIGTERM, _raise_interrupt)
    return _call_reporting_errors(partial(_dispatch_job, options))


def _dispatch_job(options: dict[str, Any]) -> int:
    """Run the job in those tasks of the launch that should run it; return the exit status."""
    launch, command = read_launch(), repr((os.getcwd(), options))
    reason_without_mpi = join_world(launch, command)
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger(__package__).setLevel(
        logging.INFO if get_world_communicator().is_root else logging.ERROR
    )
    if options["job"] == "check-gpu":
        from .jobs.gpu import check_gpus  # loads NumPy

        check_gpus(Classify2dOptions(gpu=options["gpu"]).gpu)
        return 0
    job, output, inputs = options.pop("job"), Path(options.pop("out")), options.pop("inputs", [])

    def run_command() -> int:
        if reason_without_mpi:
            log.info(
                f"Task {launch.task_index} of {launch.task_count} runs this command alone: "
                f"{reason_without_mpi}."
            )
        if get_world_communicator().is_root or job not in _SERIAL_JOBS:
            run_job(JOBS[job](**options), list(map(Path, inputs)), output)
        return 0

    if not reason_without_mpi:
        return run_command()
    directory = output.parent if issubclass(JOBS[job], ConvertOptions) else output
    require_writable(directory, "output path")
    # An error is printed under the lock, since mpirun kills all tasks when the first one fails.
    return run_once(launch, command, directory, partial(_call_reporting_errors, run_command))


def _call_reporting_errors(function: Callable[[], int]) -> int:
    """Return the exit status from `function`, or report its exception and map it to one."""
    try:
        return function()
    except InputError as error:
        return _report_failure(str(error), 2)
    except (OSError, MemoryError) as error:
        cause = str(error) or "out of memory"
        return _report_failure(f"{cause}; the same command resumes the run", 1)
    except KeyboardInterrupt as interrupt:
        signal_number = int(interrupt.args[0] if interrupt.args else signal.SIGINT)
        return _report_failure("stopped; the same command resumes the run", 128 + signal_number)
    except Exception as error:
        traceback.print_exc()
        return _report_failure(f"{type(error).__name__}: {error}", 1)


def _report_failure(message: str, status: int) -> int:
    ranks = get_world_communicator()
    if not ranks.is_root:
        time.sleep(_ERROR_REPORT_DELAY_SECONDS)
        message += f" (rank {ranks.rank}, on {socket.gethostname()})"
    print(f"{ERROR_PREFIX}{message}", file=sys.stderr, flush=True)
    ranks.abort_all(status)
    return status
