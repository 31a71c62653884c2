"""One call for each job. The commands are thin layers on these."""
