"""A snapshot from manifests, for the tests of the pure rules."""

from gpu_spawner.core.admission import admit
from gpu_spawner.core.config import parse_config
from gpu_spawner.core.dumps import objects_in, read_snapshot
from gpu_spawner.core.offers import find_offers, why_hidden
from gpu_spawner.core.pods import read_demand
from gpu_spawner.core.request import parse_request
from gpu_spawner.sandbox import objects


def job(node, limits, name="job", **spec):
    return objects.pod(name, "elsewhere", node, limits, **spec)


def user_pod(requests=None, **spec):
    container = {"name": "notebook", "resources": {"requests": requests or {}}}
    return {"metadata": {"name": "jupyter"}, "spec": {"containers": [container], **spec}}


class World:
    def __init__(self, *items, config=None, pod=None, coverage="all"):
        self.config = parse_config(config or {})
        self.snapshot = read_snapshot(objects_in(items), self.config, coverage)
        self.draft = read_demand((pod or user_pod())["spec"])

    def drafts(self, model):
        return [self.draft]

    @property
    def offers(self):
        return find_offers(self.snapshot, self.drafts, self.config)

    @property
    def free(self):
        (offer,) = self.offers
        return offer.free

    @property
    def hidden(self):
        (node,) = self.snapshot.gpu_nodes
        return why_hidden(node, self.draft, self.config)

    def ask(self, **options):
        request = parse_request({f"gpu_{key}": value for key, value in options.items()})
        return admit(request, self.drafts, self.snapshot, self.config)
