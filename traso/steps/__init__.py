"""One function for each step, with all of its policy. The Python API and the commands both call these."""
