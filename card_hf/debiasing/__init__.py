"""An existing reward model: its head's input, the corrected targets and the fit."""
