"""Fitting a detection method, and setting its thresholds for a guaranteed false-positive rate."""
