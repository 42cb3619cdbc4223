"""YAML and JSON as people save them, within limits."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

_Loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
for _tag in ("timestamp", "value"):  # to Kubernetes, a date and a lone `=` are text
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class InputError(ValueError):
    """A file or a setting that cannot be used. The message is for whoever wrote it."""


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8-sig" or b"\0" in data:
            raise InputError(f"not a text file (bad {error.encoding} at byte {error.start})") from None
        return data.decode("cp1252", errors="replace")


def parse_documents(text: str) -> list[Any]:
    """Every document in a YAML stream, or in JSON values that follow one another."""
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _parse_yaml(text)
    try:
        return list(_parse_json(text))
    except RecursionError:
        raise InputError(_TOO_DEEP) from None
    except ValueError as error:
        try:
            return _parse_yaml(text)  # JSON documents between `---` lines, or with comments
        except InputError:
            raise InputError(f"not valid JSON: {error}") from None


def _parse_json(text: str) -> Iterator[Any]:
    decoder, next_value, position = json.JSONDecoder(), re.compile(r"[^\s\ufeff]"), 0
    while start := next_value.search(text, position):
        document, position = decoder.raw_decode(text, start.start())
        yield document


def _parse_yaml(text: str) -> list[Any]:
    try:
        _check_shape(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        # Quoted with its escapes, and with the line before, which shows a tab or a no-break space.
        near = "\n".join(line[:60] for line in text.split("\n", number + 1)[max(number - 1, 0) : number + 1])
        raise InputError(f"line {number + 1}: not valid YAML: {error.problem}, near {near!r}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from None


def _check_shape(text: str) -> None:
    """Refuse, before anything is built, what would overflow the parser's stack or grow without bound."""
    sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    values = aliased = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            if event.anchor:
                sizes[event.anchor] = MAX_ALIASED_VALUES + 1  # an alias inside its own anchor never ends
            if len(open_collections) > MAX_DEPTH:
                raise InputError(_TOO_DEEP)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            if anchor:
                sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor or "", 1)
            values += size
            aliased += size
            if aliased > MAX_ALIASED_VALUES:
                raise InputError(f"its aliases expand to more than {MAX_ALIASED_VALUES:,} values")


def key_lines(text: str) -> dict[tuple[str, ...], int]:
    """The line of each key and list item of a document that `parse_documents` accepted, by its path.

    Refuses a repeated key, whose first value YAML would silently drop.
    """
    lines: dict[tuple[str, ...], int] = {}

    def walk(node: yaml.Node, path: tuple[str, ...]) -> None:
        children: Sequence[tuple[str, yaml.Node, yaml.Node]] = ()
        if isinstance(node, yaml.MappingNode):
            children = [(str(key.value), key, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(str(index), item, item) for index, item in enumerate(node.value)]
        for name, marked, child in children:
            if (*path, name) in lines and name != "<<":
                raise InputError(f"line {marked.start_mark.line + 1}: {name} is given twice")
            lines[(*path, name)] = marked.start_mark.line + 1
            walk(child, (*path, name))

    try:
        for document in yaml.compose_all(text, _Loader):
            walk(document, ())
    except yaml.YAMLError:
        return {}  # the rare JSON that is not also YAML
    return lines
