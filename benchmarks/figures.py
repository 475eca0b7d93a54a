"""How figures are written."""

from collections.abc import Iterable, Sequence
from statistics import median


def compact(value: float) -> str:
    """Three digits, in thousands or millions."""
    value = float(f"{value:.3g}")
    for unit, suffix in ((1e9, " G"), (1e6, " M"), (1e3, " k")):
        if value >= unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def with_spread(samples: Sequence[float], unit: str = "") -> str:
    """The median, then the least and the greatest."""
    middle = f"{compact(median(samples))} {unit}".strip()
    if len(samples) == 1:
        return middle
    return f"{middle} ({compact(min(samples))} to {compact(max(samples))})"


def times(ratio: float) -> str:
    decimals = 0 if ratio >= 100 else 1 if ratio >= 10 else 2 if ratio >= 0.01 else 3
    return f"{ratio:.{decimals}f}x"


def ratio(samples: Sequence[float], others: Sequence[float]) -> str:
    return times(median(samples) / median(others))


def shown(row: dict) -> dict[str, str]:
    """The cells of a row, without the data that is kept beside them."""
    return {heading: cell for heading, cell in row.items() if not heading.startswith("_")}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ((cell.replace("|", "\\|") for cell in line) for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)
