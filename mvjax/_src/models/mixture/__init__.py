"""Mixtures of normals."""
