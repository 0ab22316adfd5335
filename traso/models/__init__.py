"""Classifiers: what they are made of, and how they take their images."""
