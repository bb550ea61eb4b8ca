"""Fused kernels for Hopper GPUs. Only `mosaic` imports Pallas, so import it when it is needed."""

# Pallas Mosaic GPU's interface is unstable, and earlier releases cannot build the kernel.
MIN_JAX = (0, 11, 2)
