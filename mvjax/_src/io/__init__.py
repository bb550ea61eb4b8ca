"""What crosses into JAX or out of it: other libraries' arrays, host rows, streams and files."""
