"""Check each implementation on this machine's GPU, and record the fastest: `python -m mvjax.tune`.

It is a command, and has no public names.
"""
