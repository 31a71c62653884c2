"""For each command its settings and its steps. `--help` reads the settings, so they need no torch."""
