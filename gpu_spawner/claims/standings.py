"""What a claim in line could use: which account's limits apply to it, and which GPUs those allow."""

from collections.abc import Callable
from dataclasses import replace

from gpu_spawner.admission.limits import Allowance, unlimited
from gpu_spawner.admission.request import quote
from gpu_spawner.admission.unusable import why_away
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import listing
from gpu_spawner.claims.asks import Ask
from gpu_spawner.claims.claim import Claim, Standing
from gpu_spawner.claims.durations import duration_of
from gpu_spawner.claims.lending import with_loans
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot
from gpu_spawner.config.schema import GpuConfig


def accounts_for(
    asked: str | None, allowance: Allowance, config: GpuConfig
) -> tuple[Allowance, ...] | Refusal:
    """The allowances that a request could come under. A hub that has no accounts ignores `gpu_account`."""
    if choices := allowance.choices(asked if config.accounts else None):
        return choices
    theirs = listing((each.account for each in allowance.choices(None) if each.account), "or")
    instead = f"Choose {theirs}." if theirs else "Leave gpu_account out."
    return Refusal("limit", f"{quote(asked)} is not one of your accounts.", instead)


def paying_for(
    claim: Claim,
    allowance: Allowance,
    with_held: Callable[[Allowance], Allowance],
    snapshot: Snapshot,
    config: GpuConfig,
) -> Allowance | Refusal:
    """The allowance under the account that the request names, or else under the first that allows it."""
    ask = claim.ask
    assert ask
    if isinstance(choices := accounts_for(ask.terms.account, allowance, config), Refusal):
        return choices
    if len(choices) == 1:
        return with_held(choices[0])

    def is_within(each: Allowance) -> bool:
        return not (each.why_not(claim.gpus) or isinstance(duration_of(ask.terms.duration, each), Refusal))

    def obstacles(each: Allowance) -> tuple[bool, bool]:
        return not ask.want(snapshot, config, widest(ask, each, config)).candidates, not is_within(each)

    counted = list(map(with_held, choices))
    chosen = next((each for each in counted if claim.standing and each.account == claim.account), None)
    return chosen if chosen and is_within(chosen) else min(counted, key=obstacles)


def widest(ask: Ask, allowance: Allowance, config: GpuConfig) -> Allowance:
    return (with_loans(allowance, config) if ask.terms.borrow else None) or allowance


def standing_of(claim: Claim, allowance: Allowance, snapshot: Snapshot, config: GpuConfig) -> Standing | None:
    """It is worked out again when the nodes or the user's rights have changed. None if it can never start."""
    ask = claim.ask
    assert ask
    # Equal configurations may differ in the order of their models, hence the id.
    before, rights = claim.standing, (allowance.models, allowance.modes, allowance.reservations)
    basis = snapshot.nodes, snapshot.startable_nodes, snapshot.coverage, rights, id(config), config
    if before and before.basis == basis:
        return before
    own = ask.want(snapshot, config, allowance)
    want = ask.want(snapshot, config, widest(ask, allowance, config)) if ask.terms.borrow else own
    if want.places:
        return Standing(0, want, places=own.places, last_candidates=want.candidates, basis=basis)
    last = want.candidates or (before.last_candidates if before else frozenset())
    if not want.candidates and snapshot.coverage != "none" and not _may_return(ask, last, snapshot, config):
        return None
    if not want.candidates and before:
        want = replace(want, what=before.want.what)
    return Standing(0, want, why_away(last, snapshot), last_candidates=last, basis=basis)


def _may_return(ask: Ask, last: frozenset[CandidateKey], snapshot: Snapshot, config: GpuConfig) -> bool:
    """Whether a claim's GPUs may be away only for a moment, and are not gone or now someone else's.

    A node shows no GPUs while its device plugin restarts, and other labels while those are renewed.
    """
    fleet, for_others = snapshot.fleet, ask.want(snapshot, config, unlimited(config)).candidates
    if not last:  # This hub process has never seen them.
        return not for_others or any(node.trouble for node in snapshot.running_nodes)
    names = fleet.cached("names", lambda: {node.name for node in fleet})
    return any(name in names for name, _ in last - for_others)
