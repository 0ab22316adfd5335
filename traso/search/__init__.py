"""Adaptive strategy optimisation: the genetic search of TRA²SO for the attack to train on."""
