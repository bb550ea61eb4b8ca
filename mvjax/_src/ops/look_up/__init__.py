"""Score rows of discrete features, by looking them up in a table."""

from mvjax._src.ops.look_up import reference, xla
from mvjax._src.ops.look_up.reference import Lookup
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["Lookup", "look_up"]

look_up = Pass("look_up", reference.run, xla.run)
