"""Linear algebra on summaries, which never sees all the rows: structures, factors and rank."""
