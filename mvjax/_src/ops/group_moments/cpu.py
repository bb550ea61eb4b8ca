"""The kernel of class moments serves groups too."""

from mvjax._src.ops.class_moments.cpu import KERNEL

__all__ = ["KERNEL"]
