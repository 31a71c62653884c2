"""Feature extraction and both stages on several processes. It takes the flags of `card-hf train`.

    accelerate launch --config_file recipes/accelerate_configs/ddp.yaml recipes/train_card.py \
        --dataset pairs.jsonl --surrogate length --output_dir my-reward-model
"""

import sys

from card_hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
