"""Snakemake's command line with meshsweep's own output. `meshsweep run` and run.sh start this module."""

import atexit
import contextlib
import gc
import io
import sys

from snakemake.cli import args_to_api, parse_args
from snakemake.cli import main as snakemake
from snakemake.exceptions import print_exception

FULL_OUTPUT = "--full-output"


def _run() -> bool:
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            parser, args = parse_args(None)
    finally:
        sys.stderr.writelines(line for line in printed.getvalue().splitlines(True) if not line.startswith("Using "))
    is_pretence = args.dryrun or args.touch or args.executor in ("dryrun", "touch")
    # Whoever sets one of Snakemake's options for its output wants to see that output.
    if is_pretence or args.verbose or args.debug or args.debug_dag or args.quiet is not None:
        return args_to_api(args, parser)

    from meshsweep.sweep.hooks import BRIEF

    BRIEF.is_wanted = True
    try:
        has_succeeded = args_to_api(args, parser)
    finally:
        BRIEF.clear()
    if BRIEF.console and not has_succeeded:
        BRIEF.console.explain_failure()
    return has_succeeded


def main() -> None:
    # Collecting garbage at the exit would only delay it.
    atexit.register(gc.freeze)
    sys.argv[0] = "snakemake"
    if FULL_OUTPUT in sys.argv:
        sys.argv[:] = [word for word in sys.argv if word != FULL_OUTPUT]
        snakemake()
    try:
        sys.exit(0 if _run() else 1)
    except Exception as error:
        print_exception(error)
        sys.exit(1)


if __name__ == "__main__":
    main()
