"""Prints the figures of one or two sides as a Markdown table."""

from collections.abc import Mapping


def print_table(sides: Mapping[str, Mapping[str, float]]) -> None:
    """A column for each side and, when there are two, one for the first's figure over the second's."""
    compared = len(sides) == 2
    header = ["", *sides, *([" / ".join(sides)] if compared else [])]
    print(f"| {' | '.join(header)} |\n|---|{'---:|' * (len(header) - 1)}")
    for name in dict.fromkeys(name for side in sides.values() for name in side):
        values = [side.get(name) for side in sides.values()]
        if compared:
            first, second = values
            values.append(first / second if first is not None and second else None)
        print(f"| {name} | {' | '.join(map(figure_text, values))} |")


def figure_text(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
