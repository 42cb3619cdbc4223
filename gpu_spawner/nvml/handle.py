"""Calls into NVML, with its errors sorted: never supported, failing for now, or the end of a reading."""

from typing import Any

import pynvml

from gpu_spawner.nvml.faults import Fault

_NOT_SUPPORTED, _NOT_FOUND, _NO_SUCH_FUNCTION, _OTHER_STRUCT_VERSION, _DEPRECATED = 3, 6, 13, 25, 26
_NEVER_WORKS = {_NOT_SUPPORTED, _NO_SUCH_FUNCTION, _OTHER_STRUCT_VERSION, _DEPRECATED}
_ENDS_READING = {"gpu_lost", "reset_required", "no_driver", "version_mismatch"}


def require(function: str, *arguments: object) -> Any:
    """Raises a `Fault` if it fails."""
    try:
        return getattr(pynvml, function)(*arguments)
    except pynvml.NVMLError as error:
        raise Fault.of_code(error.value, str(error)) from error


def optional(function: str) -> Any:
    try:
        return require(function)
    except Fault:
        return None


class Handle:
    """Asks one device, and does not ask again for what it will never give."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._never: dict[tuple[object, ...], int] = {}
        self.fault: Fault | None = None
        """The last failure that was not plain lack of support."""

    def ask(self, function: str, *arguments: object) -> Any:
        """None if there is no answer. Raises a `Fault` if no other question would get one either."""
        if self._never and (function, *arguments) in self._never:
            return None
        try:
            return getattr(pynvml, function)(self._handle, *arguments)
        except AttributeError:  # older bindings
            self._never[function, *arguments] = _NO_SUCH_FUNCTION
        except pynvml.NVMLError as error:
            if error.value in _NEVER_WORKS:
                self._never[function, *arguments] = error.value
            elif error.value != _NOT_FOUND:
                self.fault = Fault.of_code(error.value, str(error))
                if self.fault.reason in _ENDS_READING:
                    raise self.fault from error
        return None

    def first(self, functions: tuple[str, ...], *arguments: object) -> Any:
        """The answer of the first of these that gives one."""
        for function in functions:
            if (value := self.ask(function, *arguments)) is not None:
                return value
        return None

    def is_unsupported(self, function: str) -> bool:
        return self._never.get((function,)) == _NOT_SUPPORTED
