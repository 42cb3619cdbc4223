"""Renders the GPU selector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from markupsafe import Markup

from gpu_spawner.admin.parts import templates_of
from gpu_spawner.admission.offers import Offer
from gpu_spawner.admission.request import MAX_TEXT, Request
from gpu_spawner.admission.sizing import describe_floor
from gpu_spawner.admission.wording import duration
from gpu_spawner.claims.listings import Listing
from gpu_spawner.gpus.names import select_models, select_vendor
from gpu_spawner.hub.profile_facts import ProfileFacts, key_of, offer_key
from gpu_spawner.hub.selector_terms import Answer, Row, TermsPart
from gpu_spawner.hub.site_form import APART_KEY, CHOOSING_KEYS

STATIC_FOLDER = Path(__file__).parent / "static"
# Each count is an option in everyone's form, and one node can advertise any number of GPUs.
LARGEST_COUNT = 256
_MOST_LINES_IN_ONE_COLUMN = 8
_TEMPLATES = templates_of("gpu_spawner.hub")
_SECTION = Markup('<section id="gpu-selector" class="mb-2" aria-labelledby="gpu-heading"{}>\n{}</section>\n')
_LAST = Markup(
    '<div id="gpu-last" class="ms-auto" data-key="{}" data-count="{}" data-terms="{}">Last time: {} '
    '<button type="button" class="btn btn-sm btn-primary py-0 ms-1" hidden>Pick it again</button></div>\n'
)
_REFRESH = Markup(' data-refresh-url="{}"')
_DATA = Markup('<div id="gpu-{}" hidden{}>{}</div>\n')
_START = Markup(' data-start="{}"{}')
_SCRIPT = Markup('<script src="{}"></script>\n')


@dataclass(frozen=True)
class Choice:
    """The offers that one request stands for. Users need not know that resource names differ."""

    key: str
    first: Offer
    sharing: list[str]
    memory_gb: list[int]
    total: int
    free: int | None
    most: int
    """The largest count that can be picked now."""
    most_by_waiting: int
    waiting: int
    reserved: bool
    running_free: int
    """The part of `free` for which no machine has to start."""
    startup: str | None
    floor: str
    out_of_service: str | None
    row: Row | None
    with_loans: "Choice | None"

    @property
    def widest(self) -> "Choice":
        return self.with_loans or self

    @property
    def topics(self) -> list[str]:
        """What the form explains when this is picked."""
        return [topic for topic in (self.first.gpu.mode, *self.sharing) if topic != "shared"]


@dataclass(frozen=True)
class KeptChoice:
    """What the user asked for last, for a form that is shown again."""

    request: Request
    profile: Mapping[str, str]
    """The options that choose a profile."""

    @classmethod
    def of(cls, request: Request, options: Mapping[str, Any]) -> "KeptChoice":
        texts = {k: v for k, v in options.items() if isinstance(v, str) and len(k + v) <= 2 * MAX_TEXT}
        ours = CHOOSING_KEYS.union(() if APART_KEY in options else request.to_options())
        return cls(request, {k: v for k, v in texts.items() if k not in ours and "profile" in texts})


@dataclass(frozen=True)
class Picked:
    """What an open form has picked."""

    request: Request
    is_own: bool
    """Whether that is the profile's own GPUs."""
    profile: Mapping[str, str]

    @property
    def key(self) -> str:
        return key_of(self.request)


@dataclass(frozen=True)
class Setting:
    """All that the form's fields depend on, but for the offers and what is picked."""

    default_gpus: int
    limit: str | None
    ways: tuple[str, ...]
    """The values of `gpu_wait` that can be picked, the best first."""
    max_wait: float
    is_quota_tight: bool
    no_gpu_caveat: str
    is_change: bool
    has_left_out: bool
    """Whether there are other offers, which the running server's profile cannot have."""
    terms: TermsPart = TermsPart()  # noqa: RUF009 (it is frozen)


@dataclass(frozen=True)
class Start:
    """What is picked when the form opens."""

    offer: str = "none"
    count: int = 1
    is_full: bool = False
    wait: str = ""
    is_kept: bool = False


def _choice(listings: Sequence[Listing], row: Row | None) -> Choice:
    listings = [each for each in listings if not each.offer.out_of_service] or listings
    offers, lent = [each.offer for each in listings], [each.with_loans or each for each in listings]
    known = offers[0].free is not None
    ever = min(max(each.most_by_waiting for each in listings), LARGEST_COUNT)
    most = min(LARGEST_COUNT, max(offer.max_free or 0 for offer in offers)) if known else ever
    startup = max(offer.startup_seconds or 0 for offer in offers)
    return Choice(
        key=offer_key(offers[0].gpu),
        first=offers[0],
        sharing=sorted({offer.gpu.sharing for offer in offers if offer.gpu.sharing}),
        memory_gb=sorted({offer.gpu.memory_gb for offer in offers if offer.gpu.memory_gb}),
        total=sum(offer.total for offer in offers),
        free=sum(offer.free or 0 for offer in offers) if known else None,
        most=max(most, 1) if row and row.start == "soon" else most,
        most_by_waiting=ever,
        waiting=max(offer.waiting for offer in offers),
        reserved=any(offer.reserved for offer in offers),
        running_free=sum((offer.free or 0) - offer.startable for offer in offers),
        startup=duration(startup) if startup else None,
        floor=describe_floor(offers[0].floor),
        out_of_service=offers[0].out_of_service,
        row=row,
        with_loans=_choice(lent, None) if any(each.with_loans for each in listings) else None,
    )


def _default(choices: Sequence[Choice], wanted: int) -> Start:
    """Picks the offer and count for a user with `default_gpus`, much as admission would."""

    def rank(choice: Choice) -> tuple[object, ...]:
        starts_machine = bool(choice.startup and not choice.running_free)
        return not choice.reserved, starts_machine, -min(wanted, choice.most), choice.memory_gb

    models = _by_model([choice for choice in choices if wanted and choice.most])
    best = min((each[0] for each in models), key=rank, default=None)
    return Start(best.key, min(wanted, best.most)) if best else Start()


def _fitting(choices: Sequence[Choice], request: Request) -> Choice | None:
    """Finds what a request asks for. If a link left the model open, the first that fits stands in."""
    models = select_models(request.model or "", {choice.first.gpu.model for choice in choices})
    vendor = select_vendor(request.model or "")
    fitting = (
        choice
        for choice, gpu in ((each, each.first.gpu) for each in choices)
        if (not request.model or gpu.model in models or gpu.vendor == vendor)
        and request.mode in (None, gpu.mode)
        and request.mig_profile in (None, gpu.mig_profile)
        and max(choice.memory_gb, default=0) >= (request.min_memory_gb or 0)
        and 0 < request.count <= choice.widest.most_by_waiting
    )
    return next(fitting, None)


def _first_pick(choices: Sequence[Choice], kept: Request | None, setting: Setting) -> Start:
    if kept is None:
        return Start("") if setting.is_change else _default(choices, setting.default_gpus)
    # A running server that waits for a free GPU would only be asked to confirm once more.
    wait = word if (word := str(kept.wait).lower()) in setting.ways and not setting.is_change else ""
    if choice := _fitting(choices, kept):
        most = (choice.widest if setting.terms.picked.borrow else choice).most
        return Start(choice.key, kept.count, kept.count > most, wait, is_kept=True)
    return Start("" if kept.count else "none") if setting.is_change else Start(wait=wait, is_kept=True)


def _by_model(choices: Sequence[Choice]) -> list[list[Choice]]:
    return [list(group) for _, group in groupby(choices, key=lambda choice: choice.first.gpu.model)]


def _columns(models: list[list[Choice]]) -> list[list[list[Choice]]]:
    """Splits a long list in two of much the same height."""
    ends = list(accumulate(1 + len(choices) for choices in models))
    if len(models) < 2 or ends[-1] <= _MOST_LINES_IN_ONE_COLUMN:
        return [models]
    first = min(range(1, len(models)), key=lambda count: abs(2 * ends[count - 1] - ends[-1]))
    return [models[:first], models[first:]]


def render_selector(
    listings: Sequence[Listing] | None,
    profiles: Sequence[ProfileFacts],
    setting: Setting,
    kept: KeptChoice | None,
    last: Request | None,
    answer: Answer | None,
    script_url: str | None,
    refresh_url: str | None,
) -> str:
    """`listings` is None when the cluster cannot be read."""
    choices, fields = _render_fields(
        None if listings is None else tuple(listings),
        setting,
        kept.request if kept else None,
        _own_gpu(profiles),
    )
    if last and (choice := _fitting(choices, last)):
        name, gpu = choice.first.name, choice.first.gpu
        what = {"shared": f"shared {name}", "mig": f"{name}, MIG slice {gpu.mig_profile}"}
        terms = json.dumps(replace(last.terms, borrow=False).to_options())
        fields += _LAST.format(choice.key, last.count, terms, what.get(gpu.mode, f"{last.count} {name}"))
    if answer:
        marks = _START.format(answer.start, " data-needs-less-time" * answer.needs_less_time)
        fields += _DATA.format("answer", marks, answer.text)
    fields += _DATA.format("profiles", Markup(" data-live"), json.dumps(list(map(vars, profiles))))
    fields += _DATA.format("kept-profile", "", json.dumps(dict(kept.profile) if kept else {}))
    section = _SECTION.format(_REFRESH.format(refresh_url) if refresh_url else "", fields)
    return str(section + (_SCRIPT.format(script_url) if script_url else ""))


def _own_gpu(profiles: Sequence[ProfileFacts]) -> str | None:
    """Describes the GPU that every server gets. Empty if it depends on the profile; None if none does."""
    return next(("" if each.slug else each.gpu for each in profiles if each.gpu), None)


@lru_cache(maxsize=32)  # every open form asks again every few seconds, and most users get the same
def _render_fields(
    listings: tuple[Listing, ...] | None, setting: Setting, kept: Request | None, own_gpu: str | None
) -> tuple[list[Choice], Markup]:
    """Requests that differ only in their terms are equal, so the terms must come from `setting`."""
    groups: dict[str, list[Listing]] = {}
    for listing in listings or ():
        groups.setdefault(offer_key(listing.offer.gpu), []).append(listing)
    rows = {row.key: row for row in setting.terms.rows}
    choices = [_choice(each, rows.get(key)) for key, each in groups.items()]
    is_any_late = any(row.start == "in_line" for row in rows.values())
    start = _first_pick(choices, kept, setting)
    is_unsure = setting.is_quota_tight or any(each.free is None for each in choices)
    html = _TEMPLATES.get_template("selector.html").render(
        vars(setting),
        columns=_columns(_by_model(choices)),
        choices=choices,
        start=start,
        own_gpu=own_gpu,
        picked=setting.terms.picked.to_options(),
        max_wait=duration(setting.max_wait),
        is_unsure=is_unsure,
        is_scarce=is_unsure
        or start.is_kept
        or is_any_late
        or any(each.most < each.most_by_waiting for each in choices),
        is_readable=listings is not None,
        is_simulated=any(each.offer.simulated for each in listings or ()),
    )
    return choices, Markup(html)
