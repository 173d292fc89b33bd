"""Limits the nesting of untrusted data."""

DEEPEST = 100


def too_deep(data: object) -> bool:
    """Whether `data` nests beyond the limit. pydantic, `json` and `deepcopy` each fail at some greater depth."""
    level = [data]
    for _ in range(DEEPEST):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return any(isinstance(item, dict | list) for item in level)
