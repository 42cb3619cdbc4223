"""`per_gpu` and `images`: what admission, the line, the offers and the pod make of them."""

import pytest

from gpu_spawner.admission.offers import find_offers, offers_to_json
from gpu_spawner.admission.request import parse_request
from gpu_spawner.admission.server_container import fit_to_grant, image_notice
from gpu_spawner.admission.sizing import Floor, describe_floor, floors_of
from gpu_spawner.claims.asks import ChosenGpus, Draft, OwnGpus
from gpu_spawner.cluster.constraints import Constraints
from gpu_spawner.config.schema import ConfigError, parse_config
from gpu_spawner.sandbox.objects import nvidia_node
from tests.support.nodes import GPU, a100, t4
from tests.support.simulation import Simulation
from tests.support.world import World, job, user_pod

GIB, MIB = 2**30, 2**20
SIZED = {"models": {"A100": {"per_gpu": {"cpu": 8, "memory": "60G"}}}}


def sliced(name="sliced", **options):
    return nvidia_node(name, "NVIDIA-A100-SXM4-40GB", 40960, 2, slices={"1g.5gb": 14}, **options)


def chosen(world, **options):
    request = parse_request({f"gpu_{key}": value for key, value in options.items()})
    return ChosenGpus(request, (Draft((), world.draft),)).judge(world.snapshot, world.config, world.allowance)


def own(world, **facts):
    return OwnGpus(GPU, world.draft, **facts).judge(world.snapshot, world.config, world.allowance)


def server(pod):
    return pod["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("nodes", "floor"),
    [
        ([a100()], Floor(8000, 60 * GIB)),
        ([sliced()], Floor(1142, 8777 * MIB)),
        ([a100(replicas=4)], Floor(2000, 15 * GIB)),
        ([a100(replicas=4), a100("finer", replicas=8)], Floor(1000, 7680 * MIB)),
    ],
)
def test_a_share_or_a_slice_gets_its_fraction_of_the_cards_floor(nodes, floor):
    world = World(*nodes, t4(), config=SIZED)
    assert list(floors_of(world.snapshot, world.config).values()) == [floor]


def test_a_pool_of_shares_is_sized_by_its_running_nodes_and_else_as_one_card():
    pool = {"model": "A100", "per_node": 16, "mode": "shared", "node_selector": {"pool": "a"}}
    config = SIZED | {"pools": [pool]}
    assert World(config=config).offers[0].floor.cpu == 500
    assert World(a100(replicas=4, labels={"pool": "a"}), config=config).offers[0].floor.cpu == 2000


def test_each_amount_comes_from_the_last_entry_that_sets_it():
    models = SIZED["models"] | {"a100-40gb": {"per_gpu": {"cpu": "4500m"}}}
    (offer,) = World(a100(), config={"models": models}).offers
    assert offer.to_json()["per_gpu"] == {"cpu": 4.5, "memory_bytes": 60 * GIB}
    assert describe_floor(offer.floor) == "4.5 CPUs and 60 GB of RAM"
    assert describe_floor(Floor(1142, 8777 * MIB)) == "1.1 CPUs and 8.5 GB of RAM"


@pytest.mark.parametrize(
    ("resources", "defaults", "expected"),
    [
        ({}, {}, {"requests": {"cpu": "16000m"}}),
        ({"requests": {"cpu": "20"}}, {}, {"requests": {"cpu": "20"}}),
        ({"limits": {"cpu": "20"}}, {}, {"limits": {"cpu": "20"}}),
        ({"limits": {"cpu": "2"}}, {}, {"limits": {"cpu": "16000m"}, "requests": {"cpu": "16000m"}}),
        (
            {"requests": {"cpu": "1"}, "limits": {"cpu": "20"}},
            {},
            {"requests": {"cpu": "16000m"}, "limits": {"cpu": "20"}},
        ),
        (
            {},
            {"requests.cpu": "1", "limits.cpu": "2"},
            {"requests": {"cpu": "16000m"}, "limits": {"cpu": "16000m"}},
        ),
        ({}, {"requests.cpu": "18"}, {}),
    ],
)
@pytest.mark.parametrize("is_profiles_own", [False, True])
def test_the_pod_asks_for_what_admission_counted(resources, defaults, expected, is_profiles_own):
    def pod_with(more):
        sidecar = {"name": "sidecar", "resources": {"requests": {"cpu": "500m"}}}
        notebook = {"name": "notebook", "resources": more}
        return {"metadata": {}, "spec": {"containers": [notebook, sidecar], "overhead": {"cpu": "250m"}}}

    constraints = Constraints(defaults={"hub": defaults})
    world = World(a100(), config={"models": {"A100": {"per_gpu": {"cpu": 8}}}})
    if is_profiles_own:
        resources, expected = (
            {**r, "limits": {**r.get("limits", {}), GPU: 2}} for r in (resources, expected)
        )
    world.draft = constraints.demand_of(pod := pod_with(resources), "hub")
    granted = own(world) if is_profiles_own else chosen(world, count=2)
    fitted = fit_to_grant(pod, granted.grant, defaults)
    assert server(fitted)["resources"] == expected
    assert fit_to_grant(fitted, granted.grant, defaults) == fitted
    counted = {
        granted.demand.requests["cpu"],
        *(each.demand.requests["cpu"] for each in granted.grant.places),
    }
    assert counted == {constraints.demand_of(fitted, "hub").requests["cpu"]}


def test_a_pods_own_resources_are_raised_with_its_containers():
    world = World(a100(), config=SIZED, pod=user_pod(resources={"limits": {"cpu": "2"}}))
    fitted = fit_to_grant(world.pod, chosen(world, count=1).grant, {})
    assert fitted["spec"]["resources"] == {"limits": {"cpu": "8000m"}, "requests": {"cpu": "8000m"}}


def test_a_request_whose_floor_does_not_fit_is_refused_and_not_offered():
    world = World(a100(resources={"cpu": 30}), job("a100", {"cpu": 10}), config=SIZED)
    assert [(each.total, each.free, each.max_count, each.max_free) for each in world.offers] == [(4, 2, 3, 2)]
    assert world.ask(count=2).count == 2
    assert world.ask(count=3).cause.endswith("otherwise full: the server needs 24 CPU beside them.")
    assert world.ask(count=3).instead == "Free now: 2 A100-SXM4-40GB."
    assert world.ask(count=4).cause.endswith("is large enough: the server needs 32 CPU.")
    world = World(a100(resources={"cpu": 30}), job("a100", {"cpu": 10}), config=SIZED, pod=user_pod({GPU: 3}))
    assert own(world).reason == "no_room"
    assert World(a100(resources={"cpu": 7}), config=SIZED).offers == []


def test_a_profile_that_may_get_either_of_two_models_has_the_floor_of_the_one_that_it_is_sent_to():
    config = {"models": SIZED["models"] | {"T4": {"per_gpu": {"cpu": 2, "memory": "100G"}}}}
    world = World(a100(), t4(), config=config, pod=user_pod({GPU: 1}))
    assert own(world, is_fully_known=True).grant.floor == Floor(2000, 100 * GIB)
    assert own(world).grant.floor == Floor(2000, 60 * GIB)


def test_every_slice_of_a_node_can_be_used():
    world = Simulation(sliced(resources={"cpu": 16, "memory": "120Gi"}), config=SIZED)
    assert [world.ask(f"user{number}") for number in range(15)] == ["sliced"] * 14 + ["taken"]


def test_the_line_keeps_a_waiters_floor_from_those_who_come_later():
    both = a100(resources={"nvidia.com/mig-1g.5gb": 7, "cpu": 25})
    world = Simulation(both, config=SIZED)
    world.hold("a100", cpu=4)
    assert world.wait("large", 3, mode="exclusive") == "waiting"
    assert world.ask("small", mode="mig") == "no_room"
    world.stop("job")
    assert world.state("large") == "a100"
    assert world.claims["large"].demand.requests["cpu"] == 24000


IMAGES = {
    "pod": {"images": {"r": "r-cuda", "python": "python-cuda", "julia": "julia"}},
    "models": {"T4": {"images": {"python": "python-cuda11", "python-cuda": "python-cuda11"}}},
}


@pytest.mark.parametrize(
    ("model", "image", "runs", "is_told"),
    [
        ("a100", "r", "r-cuda", False),
        ("a100", "python", "python-cuda", False),
        ("t4", "python", "python-cuda11", False),
        ("t4", "r", "r-cuda", False),
        ("a100", "r-cuda", "r-cuda", False),
        ("a100", "julia", "julia", False),
        ("a100", "octave", "octave", True),
    ],
)
def test_an_image_becomes_its_own_gpu_version_or_stays(model, image, runs, is_told):
    world = World(a100(), t4(), config=IMAGES)
    server(world.pod)["image"], grant = image, chosen(world, model=model).grant
    fitted = fit_to_grant(fit_to_grant(world.pod, grant, {}), grant, {})
    assert (server(fitted)["image"], bool(image_notice(fitted, grant))) == (runs, is_told)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"pod": {"images": {"r": "r-cuda"}, "override": {"image": "x"}}}, "pod.override.image: this would"),
        (
            IMAGES | {"models": {"MI300": {"override": {"image": "x"}}}},
            "under `models.MI300.images`",
        ),
        ({"pod": {"images": {"a": "b", "b": "c"}}}, "a becomes b, which is itself replaced"),
        (IMAGES | {"models": {"T4": {"images": {"r-cuda": "x"}}}}, "T4.images: r becomes r-cuda, which is"),
        ({"pod": {"images": {"r": "r cuda"}}}, "'r cuda' is not the name of an image"),
        ({"models": {"T4": {"per_gpu": {"memory": 60}}}}, "60 is not between 128M and 1024T"),
        ({"models": {"T4": {"per_gpu": {"memory": "60m"}}}}, "60m is not between 128M and 1024T"),
        ({"models": {"T4": {"per_gpu": {"cpu": "8G"}}}}, "8G is not between 0.1 and 10000"),
        ({"models": {"T4": {"per_gpu": {"cpu": True}}}}, "'True' is not a Kubernetes quantity"),
        ({"models": {"T4": {"per_gpu": {"cpus": 8}}}}, "the nearest valid one is cpu"),
    ],
)
def test_a_size_or_an_image_that_cannot_be_meant_is_an_error(config, problem):
    with pytest.raises(ConfigError) as error:
        parse_config(config)
    assert problem in str(error.value)


@pytest.mark.parametrize("written", ["60G", "60Gi", "60 GB", "61440M", 60 * GIB])
def test_memory_is_read_as_kubespawner_reads_it(written):
    (offer,) = World(a100(), config={"models": {"A100": {"per_gpu": {"memory": written}}}}).offers
    assert offer.floor == Floor(0, 60 * GIB)


def test_a_model_whose_nodes_are_all_unwell_is_listed_apart_with_the_reason():
    def cordoned(node):
        node["spec"]["unschedulable"] = True
        return node

    def listed(*nodes, **options):
        world = World(*nodes, **options)
        offers = find_offers(world.snapshot, world.drafts, world.config, world.allowance, True)
        answer = offers_to_json(offers)
        assert answer["offers"] == [offer.to_json() for offer in world.offers]
        keys = ("model", "total", "free", "max_free", "max_count", "reason")
        return [tuple(map(each.get, keys)) for each in answer["out_of_service"]]

    down = t4("down", 2)
    down["status"]["conditions"][0]["status"] = "Unknown"
    assert listed(cordoned(t4()), a100()) == [
        ("T4", 1, 0, 0, 1, "The only node with such GPUs is cordoned for maintenance.")
    ]
    assert listed(cordoned(t4()), down) == [
        ("T4", 3, 0, 0, 2, "Every node with such GPUs is cordoned for maintenance or is not ready.")
    ]
    assert listed(cordoned(t4()), t4("well")) == []
    assert listed(t4(taints=["ToBeDeletedByClusterAutoscaler=1:NoSchedule"])) == []
    assert listed(cordoned(t4()), a100(), config={"limits": [{"models": "a100"}]}) == []
    reserved = {"reservations": [{"name": "lab", "groups": "lab"}]}
    assert listed(cordoned(t4(taints=["reserved=lab:NoSchedule"])), config=reserved) == []
