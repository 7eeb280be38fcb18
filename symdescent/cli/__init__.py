"""The `symdescent` command.

`arguments` parses the command line with only the standard library, so that `--help` is fast. `option_values`
converts option text to keyword arguments, `commands` calls the library, and `output` formats the result.
"""

import contextlib
import io
import os
import sys
from collections.abc import Sequence

from symdescent.cli.arguments import Arguments, parse_arguments, rewrite_keywords_as_options
from symdescent.errors import Error
lazy from symdescent.api.result import Result
lazy from symdescent.api.storage.files import save_result
lazy from symdescent.cli.commands import (
    generate_requested_code,
    run_derive_command,
    run_solver_command,
    validate_report_option,
    validate_save_option,
)
lazy from symdescent.cli.output import format_derive_output, format_solver_output, write_derivation_report
lazy from symdescent.printing.document import is_failure_status
lazy from symdescent.solvers.core.status import Status

EXIT_SUCCESS, EXIT_NOT_CONVERGED, EXIT_BAD_INPUT = 0, 1, 2
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # legacy encodings lack the mathematical symbols
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        # Output paths are validated first, since the solve may be long.
        validate_report_option(args)
        validate_save_option(args)
        return (
            _run_derive_and_write_outputs(args)
            if args.command == "derive"
            else _run_solver_and_write_outputs(args)
        )
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return EXIT_BROKEN_PIPE
    except (Error, OSError) as error:
        print(f"symdescent: error: {rewrite_keywords_as_options(str(error))}", file=sys.stderr)
        return EXIT_BAD_INPUT


def _run_derive_and_write_outputs(args: Arguments) -> int:
    if args.code:
        print(generate_requested_code(args), end="", flush=True)
        return EXIT_SUCCESS
    result = run_derive_command(args)
    print(format_derive_output(result, args), flush=True)
    if args.report:
        write_derivation_report(result.derivations, args.report)
    return EXIT_SUCCESS


def _run_solver_and_write_outputs(args: Arguments) -> int:
    is_machine_readable = args.json or args.latex  # then the verbose output goes to stderr
    with contextlib.redirect_stdout(sys.stderr if is_machine_readable else sys.stdout):
        result = run_solver_command(args)
    try:
        if is_machine_readable or not args.verbose:
            print(format_solver_output(result, args), flush=True)
    finally:  # a closed pipe must not lose the result
        if args.save:
            save_result(result, args.save)
    if args.latex and not result.success:
        print(rewrite_keywords_as_options(result.message), file=sys.stderr)
    if not isinstance(result, Result):  # one fit per group
        return EXIT_SUCCESS if result.success else EXIT_NOT_CONVERGED
    if args.report:
        result.report(args.report)
    if result.status == Status.INTERRUPTED:
        return EXIT_INTERRUPTED
    return EXIT_NOT_CONVERGED if is_failure_status(result.status) else EXIT_SUCCESS
