"""How old a Kubernetes object is, by this machine's clock."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any


def age_seconds(item: Mapping[str, Any]) -> float:
    created = datetime.fromisoformat(item["metadata"]["creationTimestamp"])
    return (datetime.now(UTC) - created).total_seconds()
