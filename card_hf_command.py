"""The entry point of `card-hf`.

`import card_hf` takes seconds, as it loads torch to register the models. The command opens the package without running
its `__init__`, so that `--help` and a mistyped flag are answered at once.
"""

import importlib.util
import sys


def main() -> int:
    spec = importlib.util.find_spec("card_hf")
    assert spec is not None
    sys.modules.setdefault("card_hf", importlib.util.module_from_spec(spec))
    from card_hf.commands.main import main as run_command

    return run_command()
