"""From rows or moments to factored covariances, with their derivatives."""
