"""The CPU kernels: C++ that is built at install, and called through `jax.ffi`.

They compute values only. `ops` decides where they serve, and gives them their derivatives.
"""
