from typing import Any

from card_hf.debiasing import in_place


def load_source(*arguments: Any, **options: Any) -> Any:  # until its caller has moved to in_place.load_source
    return in_place.load_source(*arguments, **options), None
