"""The cluster's nodes, with what has been worked out from them alone. Pods change far more often."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from gpu_spawner.core.nodes import Node

Result = TypeVar("Result")
_MOST_REMEMBERED = 32


class Fleet(tuple[Node, ...]):
    @cached_property
    def with_gpus(self) -> list[Node]:
        return [node for node in self if node.has_gpus]

    @cached_property
    def models(self) -> frozenset[str]:
        return frozenset(supply.gpu.model for node in self.with_gpus for supply in node.supplies)

    @cached_property
    def _remembered(self) -> list[tuple[object, Any]]:
        return []

    def remember(self, key: object, work_out: Callable[[], Result]) -> Result:
        """The key need not be hashable. A hub's users have few kinds of pod between them."""
        found: Result | None = next((value for known, value in self._remembered if known == key), None)
        if found is None:
            found = work_out()
            self._remembered[:] = [(key, found), *self._remembered[: _MOST_REMEMBERED - 1]]
        return found
