"""The settings of the jobs and of their stages. `--help` reads them, so they need no torch."""
