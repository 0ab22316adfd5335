"""The `traso` command. Its modules import torch and MLflow only once a command runs, so that `--help` is quick."""
