"""Reward models that do not pay for length, flattery, formatting or a stray concept.

Importing the package registers its models with transformers' Auto classes.
"""

from importlib.metadata import version

from card_hf.api import *  # noqa: F403
from card_hf.api import __all__ as __all__

__version__ = version("card-hf")
