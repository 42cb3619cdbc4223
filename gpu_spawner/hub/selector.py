"""Renders the GPU selector."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpu_spawner.core.offers import Offer

STATIC_FOLDER = Path(__file__).parent / "static"
_templates = Environment(
    loader=PackageLoader("gpu_spawner.hub"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


@dataclass(frozen=True)
class Choice:
    """The offers that one request stands for. Users need not know that resource names differ."""

    mode: str
    mig_profile: str
    sharing: list[str]
    memory_gb: list[int]
    total: int
    free: int | None
    most: int
    """The largest count that can be picked now."""


@dataclass(frozen=True)
class Row:
    model: str
    name: str
    description: str | None
    choices: list[Choice]


def _choice(offers: Sequence[Offer]) -> Choice:
    known = offers[0].free is not None
    return Choice(
        mode=offers[0].gpu.mode,
        mig_profile=offers[0].gpu.mig_profile or "",
        sharing=sorted({offer.gpu.sharing for offer in offers if offer.gpu.sharing}),
        memory_gb=sorted({offer.gpu.memory_gb for offer in offers if offer.gpu.memory_gb}),
        total=sum(offer.total for offer in offers),
        free=sum(offer.free or 0 for offer in offers) if known else None,
        most=max((offer.max_free or 0) if known else offer.max_count for offer in offers),
    )


def _row(offers: Sequence[Offer]) -> Row:
    groups: dict[object, list[Offer]] = {}
    for offer in offers:
        groups.setdefault((offer.gpu.mode, offer.gpu.mig_profile), []).append(offer)
    first = offers[0]
    return Row(first.gpu.model, first.name, first.description, list(map(_choice, groups.values())))


def render_selector(offers: Sequence[Offer] | None, script_url: str | None, refresh_url: str | None) -> str:
    """`offers` is None when the cluster cannot be read."""
    rows = [_row(list(group)) for _, group in groupby(offers or (), key=lambda offer: offer.gpu.model)]
    return _templates.get_template("selector.html").render(
        rows=rows,
        choices=[choice for row in rows for choice in row.choices],
        is_readable=offers is not None,
        is_simulated=any(offer.simulated for offer in offers or ()),
        script_url=script_url,
        refresh_url=refresh_url,
    )
