"""Check mvjax's GPU forms on this machine's card, and record the fastest: `python -m mvjax.tune`.

It is a command, and has no public names.
"""
