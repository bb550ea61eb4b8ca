"""Every visit to the rows. All tuning, for CPUs and GPUs, lives here.

A pass is called as ``the_pass(operands, rows)``. Its operands are data, never a callback. It has a
plain reference that says what it computes, an XLA implementation that runs everywhere, and any
kernels. `dispatch` chooses among them.
"""
