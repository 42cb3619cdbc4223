"""A verdict is the answer to a request: a grant or a refusal."""

from dataclasses import dataclass
from typing import Literal

from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.wording import Message, worded

Reason = Literal[
    "malformed", "impossible", "limit", "taken", "no_room", "out_of_service", "unavailable",
    "line_full", "cancelled", "timed_out", "quota", "pod_failed", "booked",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Refusal:
    """`cause` and `message` are in the hub's words. A command words `why` in its own."""

    reason: Reason
    why: Message | str
    instead: str = ""
    """What the user can have or do now."""
    names_other_gpus: bool = False
    """Whether `instead` lists other GPUs. If not, it is advice that only suits a user of the hub."""

    @property
    def cause(self) -> str:
        return worded(self.why)

    @property
    def message(self) -> str:
        return f"{self.cause} {self.instead}".strip()

    @property
    def is_worth_waiting_for(self) -> bool:
        return self.reason in ("taken", "no_room", "booked")


Verdict = Grant | Refusal
