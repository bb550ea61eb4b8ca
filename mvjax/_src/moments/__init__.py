"""Summaries of rows, their algebra and their stacks."""
