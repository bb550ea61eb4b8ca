"""The models: for each, its record, its fits, and what one does with it."""
