"""The selector in Chromium, above fancy-profiles, under a Content-Security-Policy."""

import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from gpu_spawner.admission.request import Request
from gpu_spawner.hub.form_fields import request_from_selector
from gpu_spawner.sandbox.objects import node
from tests.support.browser import log_in, offer, pick
from tests.support.cluster import eventually
from tests.support.nodes import GPU, a100, t4, v100
from tests.support.pods import assert_no_gpu, env, limits

CONFIG = """
import jupyterhub_fancy_profiles
c.KubeSpawner.profile_list = [
    {
        "display_name": name,
        "description": "A size",
        "kubespawner_override": {"environment": {"SIZE": name}},
        "profile_options": {"image": {"display_name": "Image", "choices": {
            image: {"display_name": image, "kubespawner_override": {"image": image}}
            for image in ("tf", "torch")
        }}},
    }
    for name in ("Small", "Large")
]
jupyterhub_fancy_profiles.setup_ui(c)
gpu_spawner.configure(c)
"""
A100 = "A100-SXM4-40GB"


@pytest.fixture
def open_form(browser, hub, cluster):
    cluster.add(
        node("cpu"),
        a100("whole"),
        a100("sliced", 1, replicas=8),
        a100("mig", slices={"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1}),
        t4(replicas=4),
        v100(),
    )
    cluster.hold("whole", {GPU: 1}, "one")
    cluster.hold("mig", {"nvidia.com/mig-1g.5gb": 2}, "small-slices")
    cluster.hold("v100", {GPU: 2}, "both")
    hub.catch_up()
    pages = []

    def open_form(name=None, **context):
        user = hub.user(name)
        pages.append(log_in(browser, hub.url, user.name, **context))
        return user, pages[-1]

    yield open_form
    for page in pages:
        page.context.close()


def radio(page, name):
    return page.get_by_role("radio", name=name)


def posted(page):
    fields = page.evaluate("Object.fromEntries(new FormData(document.getElementById('spawn_form')))")
    return request_from_selector({key: [value] for key, value in fields.items()})


def counts(page):
    return page.get_by_label("Number of GPUs").locator("option").all_text_contents()


def start(page, user):
    page.get_by_role("button", name="Start").first.click()
    eventually(lambda: user.pod is not None)
    assert user.outcome() is None
    return user.pod


def test_untouched_it_asks_for_no_gpu(open_form):
    user, page = open_form()
    expect(radio(page, "No GPU")).to_be_checked()
    assert posted(page) == Request()
    expect(radio(page, "Small")).to_be_checked()
    assert page.errors == []
    assert_no_gpu(start(page, user))


def test_picking_two_a100s_and_a_profile(open_form):
    user, page = open_form()
    pick(page, "A100", "Exclusive", count=2)
    expect(page.locator("#gpu-selector :is(select, [type=checkbox], #gpu-outlook):visible")).to_have_count(1)
    radio(page, "Large").check()
    pod = start(page, user)
    assert (pod["spec"]["nodeName"], limits(pod), env(pod)["SIZE"]) == ("whole", {GPU: "2"}, "Large")


def test_a_refused_choice_comes_back_with_its_profile_and_options(open_form, hub, cluster):
    user, page = open_form()
    assert "in use" in user.log_in().submit(
        {"gpu_model": "v100", "profile": "large", "profile-option-large--image": "torch"}
    )
    page.reload()
    expect(radio(page, "V100")).to_be_checked()
    expect(radio(page, "Large")).to_be_checked()
    cluster.api.delete("/api/v1/namespaces/elsewhere/pods/both")
    expect(page.get_by_role("status")).to_have_text("")
    pod = start(page, user)
    assert (pod["spec"]["nodeName"], env(pod)["SIZE"], pod["spec"]["containers"][0]["image"]) == (
        "v100",
        "Large",
        "torch",
    )


def test_a_click_on_an_offer_picks_just_that(open_form):
    _, page = open_form()
    pick(page, "A100", "Exclusive", count=3)
    assert counts(page) == ["1 GPU", "2 GPUs", "3 GPUs", "4 GPUs"]
    page.get_by_text("MIG slice 2g.10gb").click()
    assert posted(page) == Request(1, A100, "mig", "2g.10gb")
    expect(page.get_by_label("Number of GPUs")).to_be_hidden()

    page.get_by_text("NVIDIA T4").click()
    assert posted(page) == Request(1, "T4", "shared")
    expect(radio(page, "T4")).to_have_accessible_description(
        "A time-slice takes turns with other users and has no memory of its own: they can use it up."
    )

    radio(page, "No GPU").check()
    assert posted(page) == Request()


def test_a_full_offer_asks_how_to_wait_and_a_free_one_does_not(open_form):
    user, page = open_form()
    page.evaluate("document.addEventListener('gpu-choice', (event) => (window.heard = event.detail))")
    ways = page.get_by_role("group", name="How to wait").get_by_role("radio")
    pick(page, "A100", "Exclusive", count=4)
    expect(ways).to_have_count(2)
    expect(ways.first).to_have_accessible_name("Start without a GPU and wait in line")
    assert posted(page) == Request(4, A100, "exclusive", wait="background")
    assert page.evaluate("heard") == {"waits": True, "count": 4}
    ways.last.check()
    assert posted(page).wait is True

    pick(page, "T4")
    expect(ways).to_have_count(0)
    assert (posted(page).wait, page.evaluate("heard")) == (False, {"waits": False, "count": 1})
    pick(page, "V100", wait="background")
    assert_no_gpu(start(page, user))
    assert [each["waiting"] for each in user.hub.offers() if "V100" in each["model"]] == [1]


def test_the_last_gpu_is_one_click_away_even_after_a_start_without_one(open_form):
    user, page = open_form()
    expect(page.locator("#gpu-last")).to_have_count(0)
    for options in ({"gpu_model": "a100", "gpu_count": 2}, {"gpu_count": 0}):
        user.start(options)
        user.stop()
    page.reload()
    assert posted(page) == Request()
    expect(page.locator("#gpu-last")).to_contain_text("Last time: 2 NVIDIA A100")
    page.get_by_role("button", name="Pick it again").click()
    assert (posted(page).count, posted(page).model, posted(page).mode) == (2, A100, "exclusive")


def test_counts_refresh_and_never_change_the_choice(open_form, cluster):
    _, page = open_form()
    pick(page, "A100", "Exclusive", count=3)
    offer(page, "A100").focus()
    choice = posted(page)

    job = cluster.hold("whole", {GPU: 3}, "rest")
    cluster.api.delete("/api/v1/namespaces/elsewhere/pods/both")
    cluster.add(node("new", {"amd.com/gpu": 1}, {"amd.com/gpu.product-name": "AMD_Instinct_MI210"}))
    expect(page.get_by_role("status")).to_contain_text("not free now")
    expect(radio(page, "V100")).to_have_accessible_name(re.compile("2 of 2 free"))
    expect(radio(page, "MI210")).to_be_enabled()
    expect(page.locator("#gpu-models")).to_contain_text("0 of 4 free")
    expect(offer(page, "A100")).to_be_focused()
    assert posted(page) == replace(choice, wait="background")

    cluster.api.delete(job)
    expect(page.get_by_role("status")).to_have_text("")
    for name in ("whole", "sliced", "mig", "new"):
        cluster.api.delete(f"/api/v1/nodes/{name}")
    expect(radio(page, "MI210")).to_have_count(0)
    expect(page.get_by_role("status")).to_contain_text("cannot be had now")
    assert posted(page) == choice
    assert page.errors == []


def test_an_admin_starting_someone_elses_server_gets_fresh_counts(open_form, hub, cluster):
    _, page = open_form("admin")
    page.goto(f"{hub.url}/spawn/{hub.user().name}/named")
    cluster.hold("t4", {GPU: 1}, "share")
    expect(radio(page, "T4")).to_have_accessible_name("NVIDIA T4 Shared, time-sliced · 16 GB 3 of 4 free")


def test_by_keyboard(open_form):
    _, page = open_form()
    radio(page, "No GPU").focus()
    for key in ("ArrowDown", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert posted(page) == Request(2, A100, "exclusive")
    for key in ("End", "Tab", "ArrowDown"):
        page.keyboard.press(key)
    assert posted(page) == Request(4, A100, "exclusive", wait=True)


def test_without_javascript(open_form):
    user, page = open_form(java_script_enabled=False)

    def ask(model, count):
        pick(page, model, count=count)
        page.get_by_role("button", name="Start").click()

    ask("T4", 2)
    expect(page.locator("body")).to_contain_text("The number of GPUs is at most 1 for a shared GPU")
    ask("V100", 2)
    expect(page.locator("body")).to_contain_text("GPUs on nodes that have 2 or more are in use")
    page.goto(f"{user.hub.url}/spawn")
    expect(offer(page, "V100")).to_be_checked()
    expect(radio(page, "Start without a GPU and wait in line")).to_be_checked()
    ask("T4", 1)
    eventually(lambda: user.pod is not None)
    assert user.outcome() is None
    assert user.pod["spec"]["nodeName"] == "t4"


def test_under_a_policy_that_forbids_inline_code(open_form, hub):
    _, page = open_form()

    def forbid(route):
        response = route.fetch()
        route.fulfill(
            response=response, headers={**response.headers, "content-security-policy": "default-src 'self'"}
        )

    page.route("**/spawn", forbid)
    page.reload()
    assert page.evaluate("window.jhdata") is None  # the hub's own inline script was blocked
    radio(page, "T4").check()
    assert posted(page) == Request(1, "T4", "shared")
    with page.expect_response("**/api/gpu/selector*") as refresh:
        pass
    assert refresh.value.ok


CONTRAST = """(element) => {
  const parse = (colour) => colour.match(/[\\d.]+/g).map(Number);
  let parent = element, back;
  while ((back = parse(getComputedStyle(parent).backgroundColor))[3] === 0) parent = parent.parentElement;
  const [r, g, b, alpha = 1] = parse(getComputedStyle(element).color);
  const light = (rgb) => rgb.slice(0, 3).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const pair = [light([r, g, b].map((v, i) => v * alpha + back[i] * (1 - alpha))), light(back)];
  return Math.max(...pair) / Math.min(...pair);
}"""


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_legible_on_a_phone(open_form, theme):
    _, page = open_form(color_scheme=theme, viewport={"width": 320, "height": 640})
    pick(page, "A100", count=4)
    expect(page.locator("html")).to_have_attribute("data-bs-theme", theme)
    assert page.locator("#gpu-selector").evaluate("(e) => e.scrollWidth <= e.clientWidth")
    for text in page.locator("#gpu-selector :is(span, label, p, .small):visible").all():
        assert text.evaluate(CONTRAST) >= 4.5, text.inner_text()
    radios = page.locator("#gpu-offers").get_by_role("radio").all()
    assert len({each.bounding_box()["x"] for each in radios}) == 1
