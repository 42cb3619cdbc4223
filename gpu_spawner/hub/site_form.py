"""What can be told of the site's own form: which `gpu_*` names it uses, and whether anything reads them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kubespawner import KubeSpawner

from gpu_spawner.admission.request import REQUEST_KEYS
from gpu_spawner.hub.upstream import has_own_form

APART_KEY = "gpu_request"
"""Where a profile's option or the site's reader has one of our names, the request is saved under this key."""

TERM_KEYS = frozenset({"gpu_duration", "gpu_borrow", "gpu_account"})
"""A site may have options of these names. They choose no GPU, so the selector is shown beside them."""
CHOOSING_KEYS = REQUEST_KEYS - TERM_KEYS

_FIELD = re.compile(r"""\bname\s*=\s*["']?(gpu_\w+)(?=["'\s/>])""")


@dataclass(frozen=True)
class SiteKeys:
    """The `gpu_*` names in the site's own form."""

    fields: frozenset[str] = frozenset()
    words: frozenset[str] = frozenset()
    """Every `gpu_*` word in the form's text. A script in the form may make fields of them."""

    @classmethod
    def of(cls, form: str) -> "SiteKeys":
        return cls(frozenset(_FIELD.findall(form)), frozenset(re.findall(r"(?i)gpu_\w+", form)))

    @property
    def taken(self) -> frozenset[str]:
        """The fields that have the name of a request key. Such a form picks GPUs itself, so we hide ours."""
        return self.fields & CHOOSING_KEYS

    @property
    def ours(self) -> frozenset[str]:
        """The request keys that the form leaves to us."""
        return REQUEST_KEYS - (self.words & TERM_KEYS)


class SiteOptions(dict[str, Any]):
    """The options as the site's `apply_user_options` gets them.

    Our keys are not listed, because that code may refuse keys that it does not know. It can still ask for
    one by name, because the site's own `options_from_form` may have put it there.
    """

    def __init__(self, options: Mapping[str, Any], listed: Collection[str]) -> None:
        ours = {APART_KEY} if APART_KEY in options else REQUEST_KEYS.difference(listed)
        super().__init__({key: value for key, value in options.items() if key not in ours})
        self._all = options

    def __missing__(self, key: str) -> Any:
        return self._all[key]

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self._all.get(key, default))


def may_read_options(spawner: KubeSpawner) -> bool:
    """Whether the site has code that could use an option of its own."""
    classes = type(spawner).__mro__
    return bool(
        has_own_form(spawner)
        or spawner.pre_spawn_hook
        or spawner.modify_pod_hook
        or spawner.apply_user_options
        or any(not cls.__module__.startswith("gpu_spawner") for cls in classes[: classes.index(KubeSpawner)])
    )
