"""Columns inside other columns: dotted paths, and Label Studio's exports."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from card_hf.data.columns import Row, find_column
from card_hf.errors import InputError


def at_paths(row: Row, names: Iterable[str]) -> dict[str, Any]:
    """The values of those names that are no columns, but lead into one, such as `info.post` or `answers.0.text`."""
    paths = (name for name in names if "." in name and find_column(row, name) is None)
    found = {name: _follow(row, name.split(".")) for name in paths}
    return {name: value for name, value in found.items() if value is not ...}


def _follow(value: Any, steps: list[str]) -> Any:
    """An ellipsis where the path ends early. A step that is no index goes into every entry of a list."""
    if not steps or value is None:
        return value
    if isinstance(value, Mapping):
        key = find_column(value, steps[0])
        return ... if key is None else _follow(value[key], steps[1:])
    if not isinstance(value, list):
        return ...
    if steps[0].isdecimal():
        return _follow(value[int(steps[0])], steps[1:]) if int(steps[0]) < len(value) else ...
    entries = [_follow(entry, steps) for entry in value]
    return ... if ... in entries else entries


def from_label_studio(row: Row) -> Row:
    """A pairwise task as its data, with a list of votes under each question's name. Any other row stays as it is."""
    if not isinstance(data := row.get("data"), Mapping) or not isinstance(row.get("annotations"), list):
        return row
    votes: defaultdict[str, list[str]] = defaultdict(list)
    voters, sides = [], list[str]()
    for annotation in row["annotations"]:
        if not isinstance(annotation, Mapping):
            return row
        for result in [] if annotation.get("was_cancelled") else annotation.get("result") or []:
            if isinstance(result, Mapping) and result.get("type") == "pairwise":
                shown = [name.strip() for name in str(result.get("to_name")).split(",")]
                sides = sides or shown
                if len(shown) != 2 or set(shown) != set(sides) or not data.keys() >= set(shown):
                    raise InputError(f"its annotation compares {shown}, which are not its data's two responses.")
                selected = _follow(result, ["value", "selected"])
                meanings = {"none": "tie"} | dict(zip(("left", "right"), "ab" if shown == sides else "ba", strict=True))
                votes[str(result.get("from_name"))].append(meanings.get(str(selected), str(selected)))
                voters.append(annotation.get("completed_by"))
    if len(votes) > 1:
        columns: dict[str, Any] = dict(votes)
    else:
        own = next(iter(votes.values()), [])
        columns = {**votes, "winner": own, "completed_by": voters}
    texts = {f"response_{mark}": data[name] for mark, name in zip("ab", sides, strict=False)}
    outer = {name: value for name, value in row.items() if name not in ("data", "annotations")}
    return outer | {name: value for name, value in data.items() if name not in sides} | texts | columns
