"""Finding the parts of a library's module, and stepping in around them. No class of the library is changed."""

import functools
import re
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def matching(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    """By path. In `pattern`, `*` stands for one name or number."""
    path = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return {name: module for name, module in root.named_modules() if path.fullmatch(name)}


def ancestors(path: str) -> list[str]:
    """The nearest first, and the root last."""
    names = path.split(".")
    return [".".join(names[:count]) for count in reversed(range(len(names)))]


def around(module: nn.Module, wrapper: Forward) -> None:
    """Have `wrapper(forward, *args, **kwargs)` called in place of `forward`, whose signature callers still see."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)
