"""What a check found. These names, and the keys of the dict form, are public."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from gpu_spawner.checks import display

Status = Literal["pass", "warn", "fail", "skip"]


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    title: str
    status: Status
    message: str
    fix: str | None = None
    error: str | None = None
    """A framework's own words."""
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    findings: tuple[Finding, ...]
    simulated: bool
    computed: bool
    """Whether any framework got the right result on a GPU."""

    @property
    def ok(self) -> bool:
        return not any(finding.status == "fail" for finding in self.findings)

    @property
    def summary(self) -> str:
        if self.simulated:
            return "Failed: the GPUs here are simulated, and a simulated GPU never passes."
        if not self.ok:
            return f"Failed: {self._titles('fail')}."
        if not self.computed:
            return "Nothing failed, but nothing was computed on a GPU: no framework is installed."
        if warned := self._titles("warn"):
            return f"Passed, with warnings: {warned}."
        return "Passed: the GPU's results match the CPU's."

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "computed": self.computed,
            "simulated": self.simulated,
            "summary": self.summary,
            "findings": [asdict(finding) for finding in self.findings],
        }

    def __bool__(self) -> bool:
        """Or else `assert gpu_spawner.check()` could never fail."""
        return self.ok

    def __repr__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    def _titles(self, status: Status) -> str:
        return ", ".join(finding.title for finding in self.findings if finding.status == status)
