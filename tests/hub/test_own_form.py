"""Sites whose own form picks GPUs, in fields of its own."""

import pytest

from gpu_spawner.sandbox.objects import node
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import assert_no_gpu, env, limits

CONFIG = """
from kubespawner import KubeSpawner

TERMS = "gpu_duration", "gpu_borrow", "gpu_account"

class CourseSpawner(KubeSpawner):
    async def options_form(self, _):
        count = '<select name="gpu_count"></select>' * (self.user.name == "counter")
        terms = "".join(f'<input name="{name}">' for name in TERMS) * (self.user.name == "biller")
        return f'<input name="course"><input name="gpu_for_course"><input name="gpu_mod">{count}{terms}'

    def options_from_form(self, fields):
        course = fields.get("course")[0]
        if course == "sets-spawner":
            self.use_t4()
        if course == "sets-environment":
            self.environment = {"FROM_FORM": "yes"}
        if course == "returns-our-keys":
            return {"course": course, "gpu_model": "t4"}
        if course == "saves-our-names":
            return {"course": course, "gpu_count": int(fields["cards"][0])}
        if course == "has-own-models":
            return {"course": course, "gpu_model": "none"}
        if course == "has-own-terms":
            return {"course": course, **{name: fields[name][0] for name in TERMS}}
        card = fields.get("gpu_for_course", [""])[0] or None
        count = {"gpu_count": fields["gpu_count"][0]} if "gpu_count" in fields else {}
        return {"course": course, "gpu_pick": card, **count}

    def use_t4(self):
        self.extra_resource_limits = {"nvidia.com/gpu": "1"}
        self.node_selector = {"nvidia.com/gpu.product": "Tesla-T4"}

    async def start(self):
        if self.user.name == "strict":
            self.user_options["course"]
        if self.user.name == "confined":
            self.node_selector = {"nvidia.com/gpu.product": "Tesla-T4"}
        if self.user_options.get("gpu_pick") or self.user_options.get("gpu_count") == "some":
            self.use_t4()
        return await super().start()

def apply_options(spawner, options):
    if options.get("course") == "saves-our-names":
        spawner.environment["CARDS"] = str(options["gpu_count"])
    if options.get("course") == "has-own-models":
        spawner.environment["MODEL"] = options["gpu_model"]
    if options.get("course") == "has-own-terms":
        spawner.environment["TERMS"] = " ".join(options[name] for name in TERMS)

c.CourseSpawner.apply_user_options = apply_options
c.JupyterHub.spawner_class = CourseSpawner
gpu_spawner.configure(c)
"""


@pytest.fixture(autouse=True)
def _nodes(hub, cluster):
    cluster.add(node("cpu"), t4(cards=4), a100())
    hub.catch_up()


def test_fields_and_saved_options_that_start_with_gpu_are_the_sites(hub):
    user = hub.user().log_in()
    assert user.submit({"gpu_count": "0", "course": "a", "gpu_for_course": "", "gpu_mod": "1"}) is None
    assert_no_gpu(user.pod)
    assert_no_gpu(hub.user().start({"course": "a", "gpu_pick": None, "gpu_node": "x"}))
    assert hub.user().start({"course": "a", "gpu_pick": "t4"})["spec"]["nodeName"] == "t4"


def test_the_sites_code_gets_back_what_it_saved_under_our_names(hub):
    user = hub.user().log_in()
    assert user.submit({"gpu_count": "0", "course": "saves-our-names", "cards": "2"}) is None
    assert (env(user.pod)["CARDS"], limits(user.pod)) == ("2", {GPU: "2"})
    user.stop()
    assert user.submit({"gpu_count": "0", "course": "has-own-models"}) is None
    user.stop()
    assert_no_gpu(pod := user.start())  # as it was saved
    assert env(pod)["MODEL"] == "none"


def test_a_slip_in_one_of_our_keys_is_still_caught(hub):
    user = hub.user().log_in()
    assert "Did you mean gpu_model?" in user.follow_link("gpu_modle=t4")
    assert "Did you mean gpu_count?" in user.refusal({"course": "a", "gpu_cuont": 1})


@pytest.mark.parametrize(
    "fields",
    [{"course": "a", "gpu_for_course": "t4"}, {"course": "sets-spawner"}, {"course": "returns-our-keys"}],
)
def test_the_forms_own_gpu_holds_until_the_selector_replaces_it(hub, fields):
    for selector, expected in (({"gpu_count": "0"}, "t4"), ({"gpu_count": "1", "gpu_model": "a100"}, "a100")):
        user = hub.user().log_in()
        assert user.submit(fields | selector) is None
        assert (user.pod["spec"]["nodeName"], limits(user.pod)) == (expected, {GPU: "1"})


def test_what_the_form_set_on_the_spawner_outlasts_changes_of_gpu(hub):
    user = hub.user().log_in()
    assert user.submit({"gpu_count": "0", "course": "sets-environment"}) is None
    for model in ("a100", "t4"):
        pod = user.switch({"gpu_model": model})
        assert (pod["spec"]["nodeName"], env(pod)["FROM_FORM"]) == (model, "yes")
    assert user.saved_options["course"] == "sets-environment"


def test_a_model_that_the_site_requires_without_giving_a_gpu_is_not_lifted(hub):
    assert "the site's own changes to the pod" in hub.user("confined").refusal({"gpu_model": "a100"})


def test_a_link_with_only_our_keys_starts_or_points_to_the_form(hub):
    user = hub.user().log_in()
    assert user.follow_link("gpu_model=a100") is None
    assert user.pod["spec"]["nodeName"] == "a100"
    assert hub.user("strict").log_in().follow_link("gpu_model=a100") == (
        "This hub needs more choices than the link gives. Start your server from the form instead."
    )


def test_a_form_with_a_field_of_our_name_is_left_to_pick_gpus_by_itself(hub):
    user = hub.user("counter").log_in()
    assert 'id="gpu-selector"' not in user.form()
    assert user.submit({"course": "a", "gpu_count": "some"}) is None
    assert user.pod["spec"]["nodeName"] == "t4"
    assert "this hub's own form has a field gpu_count" in hub.log


def test_fields_with_the_names_of_our_terms_stay_the_sites_beside_the_selector(hub):
    user = hub.user("biller").log_in()
    assert 'id="gpu-selector"' in user.form()
    sites = {"course": "has-own-terms", "gpu_duration": "a term", "gpu_borrow": "maybe", "gpu_account": "p-7"}

    def outcome():
        return env(user.pod)["TERMS"], limits(user.pod), user.change(method="GET").json()["end_reason"]

    t4s = {"gpu-offer": "T4/exclusive/", "gpu-count": "2"}
    assert user.submit(sites | t4s | {"gpu-duration": "2h"}) is None
    assert outcome() == ("a term maybe p-7", {GPU: "2"}, "time_limit")
    user.switch({"gpu_model": "a100"})
    assert outcome() == ("a term maybe p-7", {GPU: "1"}, None)
    user.stop()
    assert user.submit(sites | t4s) is None
    user.stop()
    user.start()  # as it was saved
    assert outcome() == ("a term maybe p-7", {GPU: "2"}, None)
    user.stop()
    assert user.submit(sites | {"gpu-offer": "none"}) is None
    assert outcome() == ("a term maybe p-7", {}, None)
