"""The summary at the top of the page, which is made from the rows of the other sections."""

from collections.abc import Iterator

#: A ratio closer to 1 than this is within the noise of a shared machine.
TIE = 0.15
_NOT_MEASURED = "It has not been measured on this release."


def summary(rows: dict[str, list]) -> str:
    tables = {name: [row for row in own if isinstance(row, dict)] for name, own in rows.items()}
    answers = {
        "[How fast is it on a GPU?](#on-a-gpu)": beside_torch(tables["gpu"])
        or f"{_NOT_MEASURED} `python -m benchmarks device` measures it on yours.",
        "[How fast is it on a CPU?](#on-a-cpu)": beside_torch(tables["cpu"]) or _NOT_MEASURED,
        "Where is something else faster?": losses(tables),
    }
    return "".join(f"- **{question}** {answer}\n" for question, answer in answers.items())


def _value(cell: str) -> float:
    return float(cell.removesuffix("x"))


def beside_torch(rows: list[dict]) -> str:
    def span(heading: str) -> str:
        cells = sorted((row[heading] for row in rows if heading in row), key=_value)
        return cells and f"{cells[0]} to {cells[-1]}"

    if not (per_row := span("over DataLoader, per row")):
        return ""
    return (
        f"It delivers torch tensors at {per_row} the speed of torch's DataLoader with the usual "
        f"code for each row, and at {span('over DataLoader, vectorised')} that of a DataLoader "
        "with hand-vectorised code."
    )


def _behind(rows: list[dict], prefix: str) -> Iterator[str]:
    """The names of the rows that have a losing ratio under a heading with this prefix."""
    for row in rows:
        ratios = [cell for heading, cell in row.items() if heading.startswith(prefix) and cell]
        if any(_value(cell) < 1 - TIE for cell in ratios):
            yield next(iter(row.values())).split(":")[0]


def losses(tables: dict[str, list[dict]]) -> str:
    if not any(tables.values()):
        return _NOT_MEASURED
    places = {
        "On a GPU, hand-written code is faster on {}.": ("gpu", "over"),
        "With tensors on a CPU, hand-written code is faster on {}.": ("cpu", "over"),
        "[Another loader](#beside-other-loaders) is faster on {}.": ("peers", "later"),
        "In the first epoch, one is faster on {}.": ("peers", "first"),
        "[Decoding](#images-and-sound) is faster in {}.": ("media", "shardloader's"),
        "[`GPTDataset`](#pretraining) is better in {}.": ("pretraining", "shardloader's"),
    }
    sentences = [
        sentence.format(", ".join(names))
        for sentence, (section, prefix) in places.items()
        if (names := list(_behind(tables[section], prefix)))
    ]
    if slower := list(_behind(tables["gaps"], "speed")):
        sentences.append(
            f"The other side is faster for {len(slower)} of the {len(tables['gaps'])} "
            "[single features](benchmark-methods.md#single-features)."
        )
    return " ".join(sentences) or "In none of the cases below, by more than the noise."
