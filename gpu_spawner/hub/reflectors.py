"""Keeps KubeSpawner's own watches, which all spawners share, alive through refusals and outages."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any


async def start_reflector(spawner: Any, kind: str, start_theirs: Callable[..., Awaitable[Any]]) -> Any:
    """A refusal cancels `progress` at once. If that was starting the events reflector, KubeSpawner would
    leave it half started, and every later spawn would wait for it in vain."""
    key = spawner._get_reflector_key(kind)

    def should_replace(reflector: Any) -> bool:
        """Whether an outage that is over has ended its watch.

        KubeSpawner replaces it only when its own timeout ends a spawn, and for a GPU ours comes first.
        """
        has_tried = reflector and reflector.first_load_future.done()
        is_dead = has_tried and (not reflector.watch_task or reflector.watch_task.done())
        return bool(is_dead and spawner.gpu_runtime.broker.is_watching_servers)

    async def start() -> Any:
        # With no `await` before KubeSpawner swaps them, or a poll could find a second one, still empty.
        if not should_replace(old := spawner.reflectors.get(key)):
            return await start_theirs()
        try:
            return await start_theirs(replace=True)
        except Exception:
            spawner.reflectors[key] = old  # to an empty one, every server would seem to have stopped
            raise

    # A shield yields to the event loop, which the poll after a refusal must not do: see `Attempt.refuse`.
    reflector = spawner.reflectors.get(key)
    is_loaded = reflector and reflector.first_load_future.done() and not should_replace(reflector)
    return await (start() if is_loaded else asyncio.shield(start()))
