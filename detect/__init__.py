"""Detecting adversarial examples by how far a transformation moves the classifier's output."""
