"""Count discrete features by class, into a table.

A table has one column for every category of every feature, feature after feature. A binary
feature may lie between 0 and 1, and then counts toward both of its categories.
"""

from mvjax._src.ops.count_categories import reference, xla
from mvjax._src.ops.count_categories.reference import CategoryCounts, TableLayout, first_columns
from mvjax._src.ops.runtime.dispatch import Pass

__all__ = ["CategoryCounts", "TableLayout", "count_categories", "first_columns"]

count_categories = Pass("count_categories", reference.run, xla.run, sums=True)
