"""All that a user is offered: by the limits of each of their accounts, under their bookings, and on loan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpu_spawner.admission.candidates import Drafts, display_order
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.offers import Offer, find_offers
from gpu_spawner.claims.bookings import Occurrence, under_booking
from gpu_spawner.claims.claim import ServerKey
from gpu_spawner.claims.lending import with_loans
from gpu_spawner.claims.outlook import Outlook
from gpu_spawner.gpus.discovery import Gpu


@dataclass(frozen=True, slots=True)
class Listing:
    offer: Offer
    """What the user can have without borrowing. Its total is 0 if that is nothing."""
    most_by_waiting: int
    with_loans: "Listing | None" = None
    """What they can have if they agree to borrow, if that is more."""
    booking: Occurrence | None = None
    """The present or next booking of these GPUs for one of the user's groups."""


def find_listings(
    outlook: Outlook, drafts: Drafts, allowances: tuple[Allowance, ...], server: ServerKey
) -> list[Listing]:
    """`allowances` are those of the accounts that may pay."""
    found = _under_any(outlook, drafts, list(allowances))
    borrowing = list(filter(None, (with_loans(each, outlook.config) for each in allowances)))
    for gpu, lent in _under_any(outlook, drafts, borrowing).items():
        own = found.get(gpu)
        if own and own.offer.out_of_service and not lent.offer.out_of_service:
            own = None
        if not own or lent.offer.total > own.offer.total:
            found[gpu] = replace(own or _none_of(lent.offer), with_loans=lent)
    for booked in _booked(outlook, drafts, allowances[0], server):
        usual = found.get(gpu := booked.offer.gpu)
        found[gpu] = _with_booking(usual, booked) if usual else booked
    return sorted(found.values(), key=lambda listing: display_order(listing.offer.gpu))


def _under_any(outlook: Outlook, drafts: Drafts, allowances: list[Allowance]) -> dict[Gpu, Listing]:
    """Accounts differ in which kinds they allow and how many, but not in what is free."""
    found: dict[Gpu, Listing] = {}
    for allowance in allowances:
        left = allowance.left
        for offer in find_offers(outlook.snapshot, drafts, outlook.config, allowance, True):
            listing = Listing(offer, offer.max_count if left is None else min(offer.max_count, left))
            found[offer.gpu] = _wider(found[offer.gpu], listing) if offer.gpu in found else listing
    return found


def _wider(one: Listing, other: Listing) -> Listing:
    first, second = one.offer, other.offer
    offer = replace(
        first,
        max_count=max(first.max_count, second.max_count),
        max_free=None if first.max_free is None else max(first.max_free, second.max_free or 0),
    )
    return replace(one, offer=offer, most_by_waiting=max(one.most_by_waiting, other.most_by_waiting))


def _none_of(offer: Offer) -> Listing:
    free = None if offer.free is None else 0
    return Listing(
        replace(offer, total=0, free=free, max_count=0, max_free=free, startable=0, reserved=False), 0
    )


def _booked(outlook: Outlook, drafts: Drafts, allowance: Allowance, server: ServerKey) -> Iterator[Listing]:
    for occurrence in outlook.bookings_of(allowance):
        assert outlook.plan
        booking, has_begun = occurrence.booking, occurrence.start <= outlook.now
        snapshot = outlook.seen_by_members(occurrence) if has_begun else outlook.snapshot
        to_group, to_user = outlook.left_in(occurrence, server)
        booked = under_booking(allowance, outlook.plan.stock(booking))
        for offer in find_offers(snapshot, drafts, outlook.config, booked):
            free = min(offer.free or 0, to_group) if has_begun else 0
            is_known, most = offer.free is not None, min(offer.max_count, booking.count, booking.per_user)
            offer = replace(
                offer,
                total=min(offer.total, booking.count),
                free=free if is_known else None,
                max_count=most,
                max_free=min(offer.max_free or 0, free, to_user) if is_known else None,
                startable=max(0, free - ((offer.free or 0) - offer.startable)),
            )
            yield Listing(offer, min(most, to_user), booking=occurrence)


def _with_booking(usual: Listing, booked: Listing) -> Listing:
    """The booked GPUs are free to a member on top of those that are free to anyone."""
    assert booked.booking
    wider = _wider(usual, booked)
    offer, free = wider.offer, None
    total = max(offer.total, booked.offer.total)
    if offer.free is not None:
        free = min(total, offer.free + (booked.offer.free or 0))
    offer = replace(offer, total=total, free=free, startable=max(offer.startable, booked.offer.startable))
    return replace(wider, offer=offer, booking=usual.booking or booked.booking)


def booked_by_others(outlook: Outlook, gpu: Gpu, allowance: Allowance) -> list[Occurrence]:
    """The bookings of this kind of GPU that have begun, and that the user is no member of."""
    if not (plan := outlook.plan):
        return []
    begun = (each for each in plan.occurrences if each.start <= outlook.now)
    others = (each for each in begun if each.booking.groups.isdisjoint(allowance.groups))
    return [each for each in others if gpu in plan.stock(each.booking).kinds]
