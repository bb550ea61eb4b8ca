"""Ways to visit rows, whatever is computed from them: in blocks, on shards, and from the host."""
