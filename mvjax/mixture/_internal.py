"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax.mixture._em import Job, Run, likeliest_run
from mvjax.mixture._model import count_parameters, of_moments

__all__ = ["Job", "Run", "count_parameters", "likeliest_run", "of_moments"]
