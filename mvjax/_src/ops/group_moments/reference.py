"""Groups are classes, so their moments are those of the class-moments pass."""

from mvjax._src.ops.class_moments.reference import run

__all__ = ["run"]
