"""Imputation: the record and its functions, EM, and the floor under the variances."""
