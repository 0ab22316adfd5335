"""Attacks. Each is a function of a `Task`, is listed in `methods`, and is judged by `verify`."""
