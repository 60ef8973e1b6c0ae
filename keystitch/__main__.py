"""The `keystitch` program: turns failures into one line and an exit status."""

import contextlib
import io
import signal
import sys
import traceback
from collections.abc import Sequence

from keystitch.errors import KeystitchError, UsageError, message
from keystitch.runtime import credentials


def _fail(cause: str, status: int) -> int:
    from keystitch.runtime import console

    print("error:", console.printable(credentials.hidden(" ".join(cause.splitlines()))), file=sys.stderr)
    return status


def _show_crash(_: object, error: BaseException, __: object) -> None:
    """An unexpected error may quote a file or a server too."""
    from keystitch.runtime import console

    console.stderr().write(credentials.hidden("".join(traceback.format_exception(error))))


def run(arguments: Sequence[str]) -> int:
    import typer

    from keystitch.commands.app import app

    own, passed = list(arguments), []
    if "--" in own and own[0] in ("prepare", "run", "retrain", "distil", "submit"):
        own, passed = own[: own.index("--")], own[own.index("--") + 1 :]
    try:
        status = app(own or ["--help"], prog_name="keystitch", standalone_mode=False, obj=passed) or 0
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except KeystitchError as error:
        return _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        is_misplaced = isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError)
        return _fail(message(error), 2 if is_misplaced else 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # how the option parser's own errors are known
            raise
        return _fail(error.format_message(), 2)
    return _fail("interrupted. The same command resumes.", 130) if status == 130 else int(status)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop cleans up as Ctrl-C does
    sys.excepthook = _show_crash
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8, as files are, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    status = run(sys.argv[1:])
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    sys.exit(status)


if __name__ == "__main__":
    main()
