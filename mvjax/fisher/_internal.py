"""What the rest of mvjax takes from this package, beyond its public names."""

from mvjax.fisher._model import of_classifier

__all__ = ["of_classifier"]
