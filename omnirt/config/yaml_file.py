"""Reads one YAML file into plain JSON data."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from omnirt.config.values import MAX_DEPTH, is_too_deep
from omnirt.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_MAX_VALUES = 100_000  # Aliases of aliases can expand to billions of values in a few lines.
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"  # Text pasted from a web page has them, and YAML takes them for letters.
_USE_PLAIN_SPACES = "holds a no-break space; use plain spaces, or put it in quotes if it is meant"


class _Composer(Composer):
    """Refuses no-break spaces, duplicate keys and alias bombs, each with its line number."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._sizes: dict[Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Node:
        node: Node = super().compose_node(parent, index)
        if isinstance(node, ScalarNode) and not node.style and _NO_BREAK_SPACE in node.value:
            raise _error_at(node, _USE_PLAIN_SPACES)
        if isinstance(node, CollectionNode) and node not in self._sizes:
            children = chain(*node.value) if isinstance(node, MappingNode) else node.value
            self._sizes[node] = 1 + sum(self._sizes.get(child, 1) for child in children)
            if self._sizes[node] > _MAX_VALUES:
                raise _error_at(node, f"holds over {_MAX_VALUES} values")
        return node

    def compose_mapping_node(self, anchor: Any) -> Node:
        """Refuse duplicate keys. ruamel.yaml misses them in a mapping that has a merge key."""
        mapping: Node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in mapping.value if isinstance(key, ScalarNode)):
            if key.value in lines:
                raise _error_at(key, f"duplicate key {key.value}, first set on line {lines[key.value]}")
            lines[key.value] = key.start_mark.line + 1
        return mapping


class _Constructor(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag in (f"{_TAG}timestamp", f"{_TAG}value"):  # A date or a lone `=` is text, as in YAML 1.2.
            return self.construct_scalar(node)
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, ValueError):  # The library trusts a value to be what its tag says.
            raise _error_at(node, f"{node.value!r:.60} is not a valid {node.tag.removeprefix(_TAG)}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file's top-level mapping. Keys are strings, and no two values share an object."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Constructor = _Composer, _Constructor
    try:
        documents = [to_json_data(document) for document in yaml.load_all(path.read_bytes()) if document is not None]
    except IsADirectoryError:
        raise ConfigError(f"{path}: is a directory; name a YAML file") from None
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except MarkedYAMLError as error:
        raise ConfigError(f"{path}: {_explain_syntax(error)}") from None
    except ReaderError as error:
        raise ConfigError(f"{path}: {_explain_encoding(error)}") from None
    except (ValueError, TypeError, OverflowError, RecursionError, AssertionError) as error:
        raise ConfigError(f"{path}: is not plain YAML data: {error}") from None
    if len(documents) > 1:
        raise ConfigError(f"{path}: holds {len(documents)} YAML documents; remove the `---` between them")
    if documents and not isinstance(documents[0], dict):
        raise ConfigError(f"{path}: should hold `key: value` lines, not {documents[0]!r:.60}")
    return documents[0] if documents else {}


def to_json_data(data: object) -> Any:
    """Copy `data` into JSON types, so that it can be validated, sent and printed. Raises `ValueError` otherwise."""
    copy = json.loads(json.dumps(data, default=str))
    if is_too_deep(copy):
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if surrogate := re.search("[\ud800-\udfff]", json.dumps(copy, ensure_ascii=False)):
        raise ValueError(f"{surrogate[0]!a} is half of a character")
    return copy


def _error_at(node: Node, problem: str) -> MarkedYAMLError:
    return MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _explain_encoding(error: ReaderError) -> str:
    if error.encoding == "unicode":
        cause = f"holds the control character U+{error.character:04X} at offset {error.position}"
        return f"{cause}; remove it, or if the file is in another encoding, save it as UTF-8"
    cause = f"is not {error.encoding.upper()} (byte 0x{error.character:02X} at offset {error.position})"
    return f"{cause}; save it as UTF-8 in your editor, or convert it with `iconv -f ITS_ENCODING -t UTF-8`"


def _explain_syntax(error: MarkedYAMLError) -> str:
    mark = error.problem_mark
    where = f"line {mark.line + 1}: " if mark else ""
    if "'\\t'" in str(error.problem):
        return f"{where}YAML allows no tab here; use spaces"
    unquoted_space = mark and re.search(f"(?m)^[^\"'#\n]*{_NO_BREAK_SPACE}", mark.buffer or "")
    if unquoted_space and error.problem != _USE_PLAIN_SPACES:
        return f"{where}{error.problem}; the file {_USE_PLAIN_SPACES}"
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{where}{error.problem}{context}"
