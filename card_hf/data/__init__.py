"""From files to rows to pairs. Nothing here knows a surrogate."""
