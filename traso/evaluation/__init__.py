"""Robustness: a verdict for each image under each attack, and the figures that follow."""
