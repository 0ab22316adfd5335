"""The record of steps in MLflow."""
