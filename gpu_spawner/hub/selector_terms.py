"""What the selector says of time, bookings, loans and money. A hub without these shows none of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from markupsafe import Markup

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request, Terms, duration_option
from gpu_spawner.admission.sizing import describe_floor
from gpu_spawner.admission.wording import duration, exact_duration
from gpu_spawner.claims.listings import Listing, booked_by_others
from gpu_spawner.claims.outlook import Outlook, Prospect
from gpu_spawner.cluster.lease import End
from gpu_spawner.hub.costs import Lasting, cost, lasting
from gpu_spawner.hub.profile_facts import offer_key
from gpu_spawner.hub.times import next_minute, time_tag

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_DURATIONS = tuple(hours * _HOUR for hours in (0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24, 48, 72, 168))
_WHEN = {
    "time_limit": "when its time is up",
    "hours": "when your GPU-hours for this week run out",
    "budget": "when your account's budget for this month runs out",
    "booking": "when its GPUs are booked for a group",
    "booking_over": "when your group's booking ends",
    "waiter": "when someone in line needs its GPUs",
}
_READY = "it is ready"
_ONLY_BOOKED = "You can have only GPUs that are booked for your group."
Options = tuple[tuple[str, str], ...]
"""The values and the texts of a list."""


@dataclass(frozen=True)
class Row:
    """What is said of one offer, for a request of one GPU."""

    key: str
    note: Markup
    start: str
    """As in a `Prospect`, or empty if the counts tell all."""


class Answer(NamedTuple):
    """What would come of the picked choice."""

    start: str
    """As in a `Prospect`."""
    needs_less_time: bool
    """Whether it has to wait, but would not with a shorter duration."""
    text: Markup


@dataclass(frozen=True)
class TermsPart:
    asks_hub: bool = False
    """Whether the script has to ask the hub what would come of a choice."""
    picked: Terms = Terms()  # noqa: RUF009 (it is frozen)
    durations: Options = ()
    accounts: Options = ()
    account_limits: tuple[tuple[str, str], ...] = ()
    rows: tuple[Row, ...] = ()
    warn_before: str = ""


def has_terms(outlook: Outlook, allowance: Allowance) -> bool:
    config = outlook.config
    return bool(
        outlook.plan
        or allowance.account
        or allowance.max_duration
        or allowance.default_duration
        or allowance.needs_ledger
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
    config, rows, is_any_short = outlook.config, dict[str, Row](), False
    has_loans = any(each.lend for each in config.reservations)
    for listing in sorted(listings, key=lambda each: bool(each.offer.out_of_service)):
        if (key := offer_key(gpu := listing.offer.gpu)) in rows:
            continue
        request = Request(1, gpu.model, gpu.mode, gpu.mig_profile, terms=terms)
        prospect = prospect_of(request) if outlook.plan or has_loans else None
        is_any_short |= bool(prospect and prospect.free_for)
        note = Markup(" ").join(_notes(listing, prospect, outlook, allowance))
        rows[key] = Row(key, note, prospect.start if prospect else "")
    is_time_short = bool(picked.free_for) if picked else is_any_short
    free_for = picked.free_for if picked and picked.start == "in_line" else None
    choices, accounts = allowance.choices(terms.account), [each.account or "" for each in allowance.accounts]
    options = ("", "The first that allows it"), *zip(accounts, accounts, strict=True)
    return TermsPart(
        asks_hub=True,
        picked=terms,
        durations=_durations(choices, terms.duration, is_time_short, free_for),
        accounts=options if accounts[1:] else (),
        account_limits=_account_limits(choices, picked) if accounts[1:] else (),
        rows=tuple(rows.values()),
        warn_before=duration(config.warn_before),
    )


def limit_summary(allowance: Allowance) -> str | None:
    """Someone who has several accounts is told the limits of each beside the choice of one."""
    if all(each.has_no_gpus for each in allowance.choices(None)):
        return _ONLY_BOOKED
    return None if allowance.accounts[1:] else allowance.summary()


def _account_limits(choices: Sequence[Allowance], picked: Prospect | None) -> tuple[tuple[str, str], ...]:
    """Once a GPU is picked, only the account that would pay for it matters."""
    paying = picked.allowance.account if picked and picked.start != "never" else None
    shown = (each for each in choices if paying in (None, each.account))
    summaries = ((each.account or "", _ONLY_BOOKED if each.has_no_gpus else each.summary()) for each in shown)
    return tuple((account, summary) for account, summary in summaries if summary)


def _notes(
    listing: Listing, prospect: Prospect | None, outlook: Outlook, allowance: Allowance
) -> Iterable[str]:
    if price := cost(listing.offer.gpu, 1, outlook.snapshot, outlook.config):
        yield f"Costs {price}."
    if (own := listing.booking) and own.start <= outlook.now:
        yield Markup("Booked for your group until {}.").format(time_tag(own.end))
    elif own:
        yield Markup("Booked for your group from {}.").format(time_tag(own.start))
    if others := booked_by_others(outlook, listing.offer.gpu, allowance):
        count, until = sum(each.booking.count for each in others), min(each.end for each in others)
        yield Markup("{} booked for a group until {}.").format(count, time_tag(until))
    if not prospect:
        return
    at = None if own and own.start == prospect.starts_by else prospect.starts_by
    turn = at and time_tag(next_minute(at))
    if prospect.free_for:
        longer = Markup(", or for longer by about {}").format(turn) if turn else ""
        yield Markup("Free now for up to {}{}.").format(_at_most(prospect.free_for), longer)
    elif turn:
        yield Markup("Your turn by about {}.").format(turn)
    if prospect.is_recall:
        yield f"On loan, and taken back for you within {duration(outlook.config.warn_before)}."


def _at_most(seconds: float) -> str:
    """Rounded down to two units."""
    unit = _HOUR if seconds >= _DAY else _MINUTE if seconds >= _MINUTE else 1
    return exact_duration(seconds // unit * unit)


def _durations(
    allowances: Sequence[Allowance], picked: float | None, is_time_short: bool, free_for: int | None
) -> Options:
    """It is empty if the duration makes no difference."""
    allowances = [each for each in allowances if not each.has_no_gpus] or [Allowance()]
    usual = {each.default_duration or each.max_duration for each in allowances}
    if usual == {None} and not (is_time_short or picked):
        return ()
    if len(usual) > 1:
        alone = "The account's default"
    elif seconds := next(iter(usual)):
        alone = f"The default: {exact_duration(seconds)}"
    else:
        alone = "As long as possible"
    limits = {each.max_duration for each in allowances}
    most = None if None in limits else max(filter(None, limits))
    lengths = {each for each in _DURATIONS if not most or each < most} | usual | limits | {picked}
    if (
        free_for and free_for < _DAY
    ):  # In coarse steps, because the time that is left shrinks as the user reads.
        lengths.add(free_for - free_for % (5 * _MINUTE))
    return ("", alone), *(
        (duration_option(each), exact_duration(each)) for each in sorted(filter(None, lengths))
    )


def answer_for(request: Request, prospect: Prospect, listing: Listing | None, outlook: Outlook) -> Answer:
    """`listing` is None if the kind of GPU is not known, as with a profile that may get one of several."""
    paragraphs = [_of_start(request, prospect, listing, outlook)]
    if prospect.start != "never":
        paragraphs.append(_of_end(prospect, listing, request.count, outlook))
        paragraphs.append(_of_size_and_cost(prospect.allowance.account, listing, request.count, outlook))
    text = Markup(" <br>").join(filter(None, map(Markup(" ").join, paragraphs)))
    return Answer(prospect.start, prospect.start == "in_line" and bool(prospect.free_for), text)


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
            yield f"It is free now for up to {_at_most(prospect.free_for)}."
        if at := prospect.starts_by:
            turn = "For longer, your turn" if prospect.free_for else "Your turn"
            late = ", after the wait on the next page would end" * (request.wait is True and at >= too_late)
            yield Markup("{} would come by about {}{}.").format(turn, time_tag(next_minute(at)), late)


def _of_end(prospect: Prospect, listing: Listing | None, count: int, outlook: Outlook) -> Iterable[str]:
    seconds, end, start = prospect.seconds, prospect.end, prospect.starts_by or outlook.now
    use = None
    if listing:
        gpu, allowance = listing.offer.gpu, prospect.allowance
        use = lasting(gpu, count, allowance, outlook.snapshot, outlook.config, outlook.now)
    is_later = prospect.start == "in_line"
    since = "it gets the GPU" if is_later else _READY
    if stop := describe_stop(seconds, end, use, start, since):
        is_cut_short = stop != describe_stop(seconds, None, None, start, since)
        sentence = "With the GPU, your server {}" if is_later and is_cut_short else "Your server {}"
        yield Markup(f"<strong>{sentence}</strong>" if is_cut_short else sentence).format(stop)
        if end and is_later and not (is_cut_short or prospect.starts_by):
            yield Markup("At the latest, it {}").format(describe_end(end))


def _of_size_and_cost(
    account: str | None, listing: Listing | None, count: int, outlook: Outlook
) -> Iterable[str]:
    if listing and (floor := describe_floor(listing.offer.floor.times(count))):
        yield f"It gets at least {floor}."
    if listing and (price := cost(listing.offer.gpu, count, outlook.snapshot, outlook.config)):
        yield f"It costs {f'the account {account} ' if account else ''}{price}."
    elif account:
        yield f"It counts for the account {account}."


def describe_stop(
    seconds: float | None, end: End | None, use: Lasting | None, start: float, since: str = _READY
) -> Markup:
    """Whichever comes first for a server that has yet to start. It is empty if nothing will stop it."""
    until_end, own = end.at - start if end else inf, seconds or inf
    if use and use.seconds < min(own, until_end):
        return Markup("will be stopped after at most {}, {}.").format(
            _at_most(use.seconds), _WHEN[use.reason]
        )
    if end and until_end < own:
        return describe_end(end)
    if not seconds:
        return Markup()
    length = exact_duration(seconds if seconds < _HOUR else seconds // _MINUTE * _MINUTE)
    return Markup("will be stopped {} after {}.").format(length, since)


def describe_end(end: End) -> Markup:
    if end.reason == "owner":
        return Markup("will lose its GPUs at {}, because their owners need them back.").format(
            time_tag(end.at)
        )
    return Markup("will be stopped at {}, {}.").format(time_tag(end.at), _WHEN[end.reason])
