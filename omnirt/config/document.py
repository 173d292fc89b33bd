"""Reads one YAML file into plain JSON data, however an editor saved it."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from omnirt.config.nesting import DEEPEST, too_deep
from omnirt.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
# YAML 1.2's scalars. PyYAML's own, from 1.1, read 1e9 as text, 010 as eight and `no` as false.
_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+",
    "float": r"[-+]?([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}
_MOST_VALUES = 100_000  # Aliases of aliases can spell billions in a few lines.


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"(?:{pattern})$")) for kind, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        node = super().compose_node(parent, index)
        assert node is not None
        if isinstance(node, yaml.CollectionNode) and node not in self._sizes:
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            self._sizes[node] = 1 + sum(self._sizes.get(child, 1) for child in children)
            if self._sizes[node] > _MOST_VALUES:
                raise yaml.MarkedYAMLError(problem=f"holds over {_MOST_VALUES} values", problem_mark=node.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, ValueError):  # PyYAML trusts a value to be what its tag says.
            problem = f"{node.value!r:.60} is not a valid {node.tag.removeprefix(_TAG)}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        mapping = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    problem = f"duplicate key {key.value}, first set on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return mapping


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value, 16 if "x" in node.value else 10))


def read_document(path: Path) -> dict[str, Any]:
    """The file's top-level mapping. Keys are strings, and no two values share an object."""
    try:
        text = _decode(path.read_bytes())
        documents = [document for document in yaml.load_all(text, _Loader) if document is not None]
        documents = [plain(document) for document in documents]
    except IsADirectoryError:
        raise ConfigError(f"{path}: is a directory; name a YAML file") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}: {_located(error)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}: line {line}: holds a control character; is this a YAML file?") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{path}: is not plain YAML data: {error}") from None
    if len(documents) > 1:
        raise ConfigError(f"{path}: holds {len(documents)} YAML documents; remove the `---` between them")
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{path}: should hold `key: value` lines, not {documents[0]!r:.60}")
    return documents[0] if documents else {}


def plain(data: object) -> Any:
    """A copy that can be checked, sent and printed; else a `ValueError`."""
    text = json.dumps(data, default=str)
    if too_deep(copy := json.loads(text)):
        raise ValueError(f"it nests more than {DEEPEST} deep")
    if half := re.search("[\ud800-\udfff]", json.dumps(copy, ensure_ascii=False)):
        raise ValueError(f"{half[0]!a} is half of a character")
    return copy


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    # Text pasted from a web page has no-break spaces where YAML needs plain ones. Inside quotes they may be meant.
    return re.sub("(?m)^[^\"'\n]+", lambda unquoted: unquoted[0].replace("\N{NO-BREAK SPACE}", " "), text)


def _located(error: yaml.MarkedYAMLError) -> str:
    where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    if "'\\t'" in str(error.problem):
        return f"{where}YAML allows no tab here; use spaces"
    begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{where}{error.problem}{begun}"
