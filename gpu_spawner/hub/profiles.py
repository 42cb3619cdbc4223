"""Picks a profile for a user who has chosen none, before the site's own code sees the options."""

from contextlib import suppress

from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.profiles import (
    Profile,
    better_profile,
    chosen_by,
    is_untouched,
    judge,
    profile_without_gpu,
)
from gpu_spawner.admission.request import REQUEST_KEYS, MalformedRequest, Request
from gpu_spawner.admission.verdicts import Refusal, Verdict
from gpu_spawner.claims.lending import with_loans
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.hub.form_fields import OptionsReader
from gpu_spawner.hub.launch import Launch
from gpu_spawner.hub.options import read_options
from gpu_spawner.hub.selector_terms import has_terms
from gpu_spawner.hub.site_form import APART_KEY


async def prepare_options(spawner: OptionsReader, attempt: Launch) -> None:
    """Nothing is refused here. The options are judged after the site's hooks, which may change them."""
    with suppress(MalformedRequest):
        asked, options = await read_options(spawner), spawner.user_options
        if asked.request.count:
            await _prepare_for(spawner, attempt, asked.request)
        elif spawner.gpu_switch:  # The profile stays, and so does not bring its own GPU back.
            attempt.declines_gpu = True
        # Someone who may have no GPU is shown no selector, and so cannot say that they want none.
        elif asked.declines_gpu or (
            isinstance(options, dict)
            and not options.get("profile")
            and not spawner.may_have_gpus(is_for_now=True)
        ):
            await _do_without_gpu(spawner, attempt)


async def name_better_profile(spawner: OptionsReader, request: Request, refusal: Refusal) -> Refusal:
    """The refusal, with a profile that would work in place of the list of what else is free."""
    profiles = await spawner.gpu_profiles()
    current = chosen_by(spawner.user_options, profiles)
    if refusal.reason == "limit" or not (better := _better(spawner, request, current, profiles)):
        return refusal
    if refusal.is_worth_waiting_for:
        return Refusal(refusal.reason, refusal.cause, f"The profile {better.title} can have one now.")
    cause = f"The profile {current.title} cannot have this GPU."
    return Refusal(refusal.reason, cause, f"Choose the profile {better.title}.")


async def _do_without_gpu(spawner: OptionsReader, attempt: Launch) -> None:
    profiles = await spawner.gpu_profiles()
    current = chosen_by(spawner.user_options, profiles)
    if not current.gpus:
        return
    attempt.has_changed_sites_pod = True
    other = profile_without_gpu(profiles)
    if other and is_untouched(spawner.user_options, current):
        _use(spawner, attempt, other, current, "has no GPU")
    else:
        attempt.declines_gpu = True


async def _prepare_for(spawner: OptionsReader, attempt: Launch, request: Request) -> None:
    attempt.wants_gpu = True
    await spawner.gpu_runtime.first_list()
    profiles, options = await spawner.gpu_profiles(), spawner.user_options
    current = chosen_by(options, profiles)
    verdict = judge(request, current, *_seen_by(spawner, request, profiles))
    is_open = (spawner.has_left_profile_open or not options.get("profile")) and is_untouched(options, current)
    # A node that is short of memory for a moment is no reason to hand someone a smaller server.
    is_unfit = isinstance(verdict, Refusal) and verdict.reason != "no_room"
    if is_open and is_unfit and (better := _better(spawner, request, current, profiles)):
        if better.defaults.keys() & (ours := request.to_options()).keys():
            keys = REQUEST_KEYS - await spawner.site_terms(options)
            sites = {key: value for key, value in options.items() if key not in keys}
            spawner.user_options = sites | {APART_KEY: ours}
        _use(spawner, attempt, better, current, "can have this GPU")
        verdict = judge(request, current := better, *_seen_by(spawner, request, profiles))
    # The site's hooks must see the server that will start, so this cannot be left until after them.
    if attempt.is_background_wait(request) and _has_to_wait(spawner, request, current, verdict):
        attempt.declines_gpu = True
        return
    # For `pre_spawn_hook`, which runs before admission. The grant's own resource takes its place.
    attempt.resource = verdict.resource if isinstance(verdict, Grant) else "nvidia.com/gpu", request.count


def _better(
    spawner: OptionsReader, request: Request, current: Profile, profiles: list[Profile]
) -> Profile | None:
    return better_profile(request, current, profiles, *_seen_by(spawner, request, profiles))


def _seen_by(
    spawner: OptionsReader, request: Request, profiles: list[Profile]
) -> tuple[Snapshot, GpuConfig, Allowance]:
    """Profiles are judged under the account, the booking or the loan that the request would have."""
    controller, allowance = spawner.gpu_runtime.controller, spawner.gpu_allowance()
    if not has_terms(outlook := controller.outlook(), allowance):
        return controller.snapshot(), controller.config, allowance
    prospects = (spawner.gpu_prospect(request, profile, allowance) for profile in profiles)
    if best := next((each for each in prospects if each.start != "never"), None):
        allowance = best.allowance
    if request.terms.borrow:
        allowance = with_loans(allowance, controller.config) or allowance
    booked = (
        each for each in outlook.bookings_of(allowance) if each.start <= outlook.now and allowance.kinds
    )
    return next(map(outlook.seen_by_members, booked), controller.snapshot()), controller.config, allowance


def _has_to_wait(spawner: OptionsReader, request: Request, profile: Profile, verdict: Verdict) -> bool:
    allowance = spawner.gpu_allowance()
    if has_terms(spawner.gpu_outlook(replaces=True), allowance):
        return spawner.gpu_prospect(request, profile, allowance).start in ("soon", "in_line")
    return isinstance(verdict, Refusal) and (
        verdict.is_worth_waiting_for or verdict.reason == "out_of_service"
    )


def _use(spawner: OptionsReader, attempt: Launch, profile: Profile, default: Profile, reason: str) -> None:
    others = {key: value for key, value in spawner.user_options.items() if key not in default.defaults}
    spawner.user_options = others | profile.options
    if spawner.orm_spawner:
        spawner.orm_spawner.user_options = dict(spawner.user_options)
    attempt.tell(f"Your server uses the profile {profile.title}, which {reason}.")
