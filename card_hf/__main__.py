"""`python -m card_hf`, which is also how `accelerate launch -m card_hf` runs a command."""

import sys

from card_hf.commands.main import main

sys.exit(main())
