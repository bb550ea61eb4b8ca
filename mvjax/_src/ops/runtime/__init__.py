"""What all passes share: blocks, shards, grouping, outputs, dispatch and tuning records."""
