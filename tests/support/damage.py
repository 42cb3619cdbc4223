"""Damage to good input, chosen by a `random.Random`. Wholly random input would fail the first check alone."""

import copy
import re

MARKUP = "<img src=x>&\"'[bold]\x1b]0;title\x07\x9b2J"
_WORDS = (
    *"\0\t\n\r \x85\xa0\u2028\ufeff\ud800\u0663\xb2\u0130\U0001f600-+.,:;=/\\#%&*!?|>'\"{}[]()0179aeE_",
    *(
        "",
        "-1",
        "1e99",
        "nan",
        "9" * 40,
        "true",
        "null",
        "{0}",
        "%s",
        "gb",
        "Gi",
        "-MIG-",
        "-SHARED",
        ".shared",
    ),
    *("nvidia.com/gpu", "1g.5gb", "mig", "shared", "Exists", "Gt", "NoExecute", "List", "[]", "{}", MARKUP),
)
_YAML = (
    *("&a ", "*a", "<<: ", "<<: *a\n", "? ", "- ", ": ", "\n---\n", "\n...\n", "|\n", ">-\n", "%YAML 1.1\n"),
    *("0x", "0b_", "1:1", ".inf", ".nan", "2026-13-45", "\\ud800", "\\U99999999", "~", "!own "),
    *(
        f"!!{tag} "
        for tag in ("bool", "int", "float", "null", "str", "binary", "set", "omap", "pairs", "map")
    ),
)
_VALUES = (
    None,
    True,
    False,
    0,
    -1,
    2,
    1.5,
    10**30,
    10**400,
    float("nan"),
    float("inf"),
    [],
    {},
    [[]],
    [None],
    [{}],
)
_TOKEN = re.compile(r"\w+|\W")


def damaged(value, random):
    """A copy with one to three faults."""
    holder = [copy.deepcopy(value)]
    for _ in range(random.randint(1, 3)):
        if isinstance(value, str):
            holder[0] = _text(holder[0], random, _WORDS + _YAML * 3 if "\n" in value else _WORDS)
        elif found := list(places(holder[0])):
            _change(*random.choice(found), found, random)
    return holder[0]


def places(tree):
    """Each value in a tree, as its parent and its key or index."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def _text(text, random, words=_WORDS):
    tokens = _TOKEN.findall(text)
    start = random.randint(0, len(tokens))
    end = start + random.choice((0, 0, 1, 1, 3))
    new = random.choice(words) if random.randint(0, 4) else "".join(tokens[start : end + 2]) * 3
    return "".join([*tokens[:start], new, *tokens[end:]])


def _change(parent, key, found, random):
    match random.randint(0, 7):
        case 0:
            del parent[key]
        case 1 if isinstance(parent, dict):
            name = _text(str(key), random) if random.randint(0, 3) else random.choice((1, None, True))
            parent[name] = parent.pop(key)
        case 1:
            parent.append(copy.deepcopy(parent[key]))
        case 2:
            other, name = random.choice(found)
            parent[key] = copy.deepcopy(other[name])
        case 3:
            parent[key] = random.choice(([parent[key]], {"name": parent[key]}, random.choice(_WORDS)))
        case 4 | 5 if isinstance(parent[key], str):
            parent[key] = _text(parent[key], random)
        case _:
            parent[key] = copy.deepcopy(random.choice(_VALUES))
