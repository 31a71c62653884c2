"""From one reward for each text of a corpus to findings, and from those to a strength and a summary."""
