"""The kinds of artifact, one module each."""
