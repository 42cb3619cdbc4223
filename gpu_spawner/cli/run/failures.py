"""A run's own failures, and its way of speaking. Standard output is left to the command."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import click

from gpu_spawner.cli.run.remote.supervisor import OWN_FAILURE

_KEY = re.compile(r"\bgpu_(model|count|mode|mig_profile|min_memory_gb|duration|borrow|account)\b")


class RunFailure(click.ClickException):
    exit_code = OWN_FAILURE

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason

    def show(self, file: IO[Any] | None = None) -> None:
        tell(f"failed ({self.reason}): {self.message}" if self.reason else f"failed: {self.message}")


def tell(text: str) -> None:
    """The text may quote the hub or a server, so it loses its control characters."""
    with suppress(OSError):
        click.echo(
            "gpu-spawner: " + "".join(c if c.isprintable() or c == "\n" else " " for c in text), err=True
        )


def with_flags(message: str) -> str:
    """The hub's message, with the command's options in place of the request's keys."""
    return _KEY.sub(lambda key: "--" + key[1].replace("_", "-"), message)


@contextmanager
def ending_by_signal() -> Iterator[None]:
    """Ctrl-C and a CI system's SIGTERM unwind the stack, which stops the server, and exit as in a shell."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {each: signal.signal(each, lambda number, _: sys.exit(128 + number)) for each in numbers}
    try:
        yield
    except BrokenPipeError:
        sys.exit(141)
    except OSError as error:
        raise RunFailure(str(error)) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
