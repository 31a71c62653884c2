"""What a reward model pays for: the measurements, their verdicts and the report."""
