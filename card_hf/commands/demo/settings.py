"""The settings of `demo`."""

from dataclasses import dataclass

from card_hf.flags import option


@dataclass(kw_only=True)
class DemoOptions:
    """Train vanilla and CARD on synthetic pairs with a planted bias, and save the CARD model."""

    output_dir: str = option("card-demo", "Where to save the model.")
    seed: int = option(42, "Seeds the data and training.")
    use_cpu: bool = option(False, "Train on the CPU even where there is an accelerator.")
    overwrite_output_dir: bool = option(False, "Replace a model that is already in output_dir.")
