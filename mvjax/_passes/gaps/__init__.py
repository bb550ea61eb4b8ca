"""The passes over rows with missing entries, which NaN marks."""
