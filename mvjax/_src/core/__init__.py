"""What every layer uses: records, statuses, argument checks, options and `jit`."""
