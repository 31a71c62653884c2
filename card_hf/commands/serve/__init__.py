"""`serve`: rewards over HTTP."""
