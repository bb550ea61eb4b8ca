"""The mathematics that several models share, from moments to factored covariances and scores."""
