"""What the selector says of time, bookings, loans and money. A hub without these shows none of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from gpu_spawner.admission.limits import Allowance, money
from gpu_spawner.admission.request import Request, Terms, duration_option
from gpu_spawner.admission.sizing import describe_floor, part_of_card
from gpu_spawner.admission.wording import duration, exact_duration
from gpu_spawner.claims.listings import Listing, booked_by_others
from gpu_spawner.claims.outlook import Outlook, Prospect
from gpu_spawner.cluster.lease import End
from gpu_spawner.gpus.discovery import Gpu
from gpu_spawner.hub.profile_facts import offer_key
from gpu_spawner.hub.times import next_minute, time_tag
from gpu_spawner.usage.rules import price_of

_HOUR = 3600
_DURATIONS = tuple(hours * _HOUR for hours in (0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24, 48, 72, 168))
_WHEN = {
    "time_limit": "when its time is up",
    "hours": "when your GPU-hours for this week run out",
    "budget": "when your account's budget for this month runs out",
    "owner": "because the owners of its borrowed GPUs need them back",
    "booking": "when its GPUs are booked for a group",
    "booking_over": "when your group's booking ends",
    "waiter": "when someone in line needs its GPUs",
}
Options = tuple[tuple[str, str], ...]
"""The values and the texts of a list."""


@dataclass(frozen=True)
class Row:
    """What is said of one offer, for a request of one GPU."""

    key: str
    note: Markup
    start: str
    """As in a `Prospect`, or empty if the counts tell all."""
    price: str


@dataclass(frozen=True)
class TermsPart:
    asks_hub: bool = False
    """Whether the script has to ask the hub what would come of a choice."""
    picked: Terms = Terms()  # noqa: RUF009 (it is frozen)
    durations: Options = ()
    accounts: Options = ()
    rows: tuple[Row, ...] = ()
    warn_before: str = ""


def has_terms(outlook: Outlook, allowance: Allowance) -> bool:
    config = outlook.config
    return bool(
        outlook.plan
        or allowance.account
        or allowance.max_duration
        or allowance.default_duration
        or any(each.lend for each in config.reservations)
        or any(each.per_gpu or each.price_per_hour is not None for each in config.models.values())
    )


def terms_part(
    listings: Sequence[Listing],
    outlook: Outlook,
    allowance: Allowance,
    terms: Terms,
    prospect_of: Callable[[Request], Prospect],
    picked: Prospect | None,
) -> TermsPart:
    """`allowance` has all of the user's accounts, and `prospect_of` takes a request for one GPU."""
    config, rows, is_time_short = outlook.config, dict[str, Row](), bool(picked and picked.free_for)
    has_loans = any(each.lend for each in config.reservations)
    for listing in sorted(listings, key=lambda each: bool(each.offer.out_of_service)):
        if (key := offer_key(gpu := listing.offer.gpu)) in rows:
            continue
        request = Request(1, gpu.model, gpu.mode, gpu.mig_profile, terms=terms)
        prospect = prospect_of(request) if outlook.plan or has_loans else None
        is_time_short |= bool(prospect and prospect.free_for)
        note = Markup(" ").join(_notes(listing, prospect, outlook, allowance))
        rows[key] = Row(key, note, prospect.start if prospect else "", _cost(gpu, 1, outlook))
    choices, accounts = allowance.choices(terms.account), [each.account or "" for each in allowance.accounts]
    return TermsPart(
        asks_hub=True,
        picked=terms,
        durations=_durations(choices, terms.duration, is_time_short),
        accounts=(("", "The first that allows it"), *zip(accounts, accounts, strict=True))
        if accounts[1:]
        else (),
        rows=tuple(rows.values()),
        warn_before=duration(config.warn_before),
    )


def limit_summary(allowances: Sequence[Allowance]) -> str | None:
    if all(each.has_no_gpus for each in allowances):
        whose = f"With the account {allowances[0].account}, you" if allowances[0].account else "You"
        return (
            f"{whose if len(allowances) == 1 else 'You'} can have only GPUs that are booked for your group."
        )
    summaries = {each.account: each.summary() for each in allowances if not each.has_no_gpus}
    if len(set(summaries.values())) == 1:
        return next(iter(summaries.values()))
    return " ".join(f"With {account}: {summary}" for account, summary in summaries.items() if summary)


def _notes(
    listing: Listing, prospect: Prospect | None, outlook: Outlook, allowance: Allowance
) -> Iterable[str]:
    if (own := listing.booking) and own.start <= outlook.now:
        yield Markup("Booked for your group until {}.").format(time_tag(own.end))
    elif own:
        yield Markup("Booked for your group from {}.").format(time_tag(own.start))
    if others := booked_by_others(outlook, listing.offer.gpu, allowance):
        count, until = sum(each.booking.count for each in others), min(each.end for each in others)
        yield Markup("{} booked for a group until {}.").format(count, time_tag(until))
    if not prospect:
        return
    if prospect.free_for:
        yield f"Free now for up to {exact_duration(prospect.free_for)}."
    if prospect.is_recall:
        yield f"On loan, and taken back for you within {duration(outlook.config.warn_before)}."
    elif prospect.starts_by and not (own and own.start == prospect.starts_by):
        yield Markup("Your turn by about {}.").format(time_tag(next_minute(prospect.starts_by)))


def _durations(allowances: Sequence[Allowance], picked: float | None, is_time_short: bool) -> Options:
    """It is empty if the duration makes no difference."""
    allowances = [each for each in allowances if not each.has_no_gpus] or [Allowance()]
    usual = {each.default_duration or each.max_duration for each in allowances}
    if usual == {None} and not (is_time_short or picked):
        return ()
    if len(usual) > 1:
        alone = "The account's default"
    else:
        alone = (
            f"The default: {exact_duration(seconds)}"
            if (seconds := min(usual, key=bool))
            else "As long as possible"
        )
    limits = {each.max_duration for each in allowances}
    most = None if None in limits else max(filter(None, limits))
    lengths = {each for each in _DURATIONS if not most or each < most} | usual | limits | {picked}
    return ("", alone), *(
        (duration_option(each), exact_duration(each)) for each in sorted(filter(None, lengths))
    )


def describe(request: Request, prospect: Prospect, listing: Listing | None, outlook: Outlook) -> Markup:
    """Says what would come of the picked choice. `listing` is None for a profile's own GPUs."""
    sentences = list(_of_start(request, prospect, listing, outlook))
    if prospect.start != "never":
        sentences += _of_end(prospect)
        if listing and (floor := describe_floor(listing.offer.floor.times(request.count))):
            sentences.append(f"It has at least {floor}.")
        cost, account = (
            _cost(listing.offer.gpu, request.count, outlook) if listing else "",
            prospect.allowance.account,
        )
        if cost:
            sentences.append(f"It costs {f'the account {account} ' if account else ''}{cost}.")
        elif account:
            sentences.append(f"It counts for the account {account}.")
    return Markup(" ").join(sentences)


def _of_start(
    request: Request, prospect: Prospect, listing: Listing | None, outlook: Outlook
) -> Iterable[str]:
    config = outlook.config
    booking, too_late = listing and listing.booking, outlook.now + config.max_wait
    if prospect.start == "never":
        if booking and booking.start >= too_late and request.wait is True:
            yield "Your group's booking begins after the wait on the next page would end."
        elif prospect.why_never:
            yield prospect.why_never
    elif prospect.is_recall:
        within = duration(config.warn_before)
        yield f"Your group's GPUs are on loan. They will be taken back for you within {within}."
    elif prospect.start == "soon":
        yield "The booked GPUs are being given back, so your server starts within a minute or two."
    elif prospect.start == "in_line":
        if prospect.free_for:
            longest = exact_duration(prospect.free_for)
            yield f"It is free now for up to {longest}: choose a shorter time, or wait."
        if at := prospect.starts_by:
            late = ", after the wait on the next page would end" * (request.wait is True and at >= too_late)
            yield Markup("Your turn would come by about {}{}.").format(time_tag(next_minute(at)), late)


def _of_end(prospect: Prospect) -> Iterable[str]:
    if (end := prospect.end) and (prospect.start == "now" or not prospect.seconds):
        yield Markup("<strong>Your server {}</strong>").format(describe_end(end))
    elif prospect.seconds:
        seconds = prospect.seconds if prospect.seconds < _HOUR else prospect.seconds // 60 * 60
        yield f"Your server will be stopped {exact_duration(seconds)} after it is ready."


def describe_end(end: End) -> Markup:
    return Markup("will be stopped at {}, {}.").format(time_tag(end.at), _WHEN[end.reason])


def _cost(gpu: Gpu, count: int, outlook: Outlook) -> str:
    """Such as `1.50 an hour`. Nodes may divide their cards into different numbers of shares."""
    if not (prices := _prices(outlook).get(gpu)):
        return ""
    least, most = (money(count * pick(prices)) for pick in (min, max))
    return f"{least if least == most else f'{least} to {most}'} an hour"


def _prices(outlook: Outlook) -> Mapping[Gpu, set[float]]:
    snapshot, config = outlook.snapshot, outlook.config

    def work_out() -> dict[Gpu, set[float]]:
        by_model = {model: price_of(model, snapshot.models, config) for model in snapshot.models}
        prices: dict[Gpu, set[float]] = {}
        for node in snapshot.gpu_nodes:
            for supply in node.supplies:
                if (price := by_model[supply.gpu.model]) is not None:
                    part, is_known = part_of_card(node, supply)
                    # The ledger counts a share of unknown size as a whole card, or a whole slice.
                    prices.setdefault(supply.gpu, set()).add(price * part * (1 if is_known else supply.units))
        return prices

    if all(each.price_per_hour is None for each in config.models.values()):
        return {}
    return snapshot.fleet.cached(("prices", list(config.models.items()), snapshot.startable_nodes), work_out)
