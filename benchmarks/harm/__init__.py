"""Whether the defaults ever make a reward less true."""
