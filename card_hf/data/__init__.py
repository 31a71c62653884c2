"""From files to examples, pairs and their surrogates."""
