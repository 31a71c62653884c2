"""`audit`: what a reward pays for."""
