"""Measuring a detector: on clean images, under attack, and over a sweep of transformations."""
