"""The passes over rows, and small linear algebra. All tuning, CPU and GPU, lives here."""
