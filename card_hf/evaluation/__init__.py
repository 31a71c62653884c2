"""From one reward for each text of a corpus to findings and a strength. Numbers only: `reporting` has the words."""
