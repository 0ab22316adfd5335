"""Reading, checking and writing the HDF5 files of artifacts."""
