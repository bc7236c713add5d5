"""From what users pass to checked shards, and from results back to their containers."""
