"""How deep data from outside may be. pydantic, `json` and `deepcopy` each fail at some depth of their own."""

DEEPEST = 100


def too_deep(data: object) -> bool:
    level = [data]
    for _ in range(DEEPEST):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        if not (level := [inner for container in containers for inner in container]):
            return False
    return any(isinstance(each, dict | list) for each in level)
