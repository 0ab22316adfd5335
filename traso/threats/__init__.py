"""Threat models: what an attacker may do to an image."""
