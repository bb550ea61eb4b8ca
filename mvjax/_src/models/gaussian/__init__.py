"""The multivariate normal distribution."""
