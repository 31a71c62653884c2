"""Which biases `debias` holds where they are, so that removing one does not feed another."""

from collections.abc import Sequence
from contextlib import suppress

from card_hf.biases.specs import BUILT_IN, parse_surrogate
from card_hf.biases.surrogate import ColumnSurrogate, Surrogate
from card_hf.checkpoints.model_files import RECORD_FILE, read_json
from card_hf.errors import InputError
from card_hf.scoring.model_scorer import ModelScorer


def held_biases(source: ModelScorer, named: Sequence[Surrogate]) -> tuple[list[Surrogate], list[str]]:
    """The built-in ones and those of the source's record, with a note on any that cannot be measured here."""
    path = source.checkpoint and source.checkpoint.own_file(RECORD_FILE)
    record = source.summary or (read_json(path) if path else {})
    settings, taken = record.get("settings", {}), {each.name for each in named}
    earlier = [*settings.get("held", ()), *(settings.get("surrogates", ()) if settings.get("strength") else ())]
    # The audit's verdict on length comes from its padding.
    specs = dict.fromkeys([*earlier, *("padding" if spec == "length" else spec for spec in BUILT_IN)])
    taken |= {"padding"} if "length" in {*taken, *specs} else set()
    held, lost = [], []
    for spec in (spec for spec in specs if spec not in taken):
        with suppress(InputError):
            if not isinstance(surrogate := parse_surrogate(spec), ColumnSurrogate):
                held.append(surrogate)
                continue
        lost.append(f"Warning: {spec} was removed from the source earlier. Give it again, or it may come back.")
    return held, lost
