"""HDF5 artifacts, the folder that keeps them, and their record in MLflow."""
