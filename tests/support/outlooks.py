"""What the selector is told of a `Simulation`."""

from dataclasses import replace

from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import Held, for_newcomer
from gpu_spawner.claims.listings import find_listings
from gpu_spawner.claims.outlook import Outlook, plan_for_newcomer
from gpu_spawner.claims.plan import needs_plan
from gpu_spawner.cluster.pods import Demand
from tests.support.simulation import chosen


def outlook_of(world):
    """As the controller's `snapshot` and `plan` give it."""
    snapshot, plan = for_newcomer(world.snapshot, world.claims), None
    if needs_plan(world.claims, world.calendar, world.now):
        plan = plan_for_newcomer(snapshot, world.claims, world.config, world.calendar, world.now)
        snapshot = replace(snapshot, kept=[*snapshot.kept, *plan.table.out_of_reach(world.now)])
    return Outlook(world.claims, snapshot, plan, world.config, world.calendar, world.now)


def allowance_of(world, user):
    return Held(world.claims.values()).against(world.allowance(user), user, None)


def new_claim(world, user, count=1, wait=False, needs=(), **options):
    ask = chosen(needs, count=count, wait=wait, **options)
    claim = Claim("new", user, "new", count, ask=ask, joined_at=world.now)
    if wait == "background":
        return replace(claim, is_change=True, has_spawn=False)
    return replace(claim, deadline=world.now + world.config.max_wait if wait else None)


def prospect_of(world, user, **options):
    return outlook_of(world).of(new_claim(world, user, **options), allowance_of(world, user))


def listings_of(world, user, account=None):
    allowances = allowance_of(world, user).choices(account)
    found = find_listings(outlook_of(world), lambda model: [Demand()], allowances, (user, "new"))
    return {each.offer.gpu.model.split("-")[0]: each for each in found}
