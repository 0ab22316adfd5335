"""Reading, checking and writing the HDF5 files of artifacts."""

from traso.store.hdf5.artifact import Artifact
from traso.store.hdf5.layouts import Arrays, Layouts, each, require, require_within, under
from traso.store.hdf5.registry import Kind
from traso.store.hdf5.writer import Writer

__all__ = ["Arrays", "Artifact", "Kind", "Layouts", "Writer", "each", "require", "require_within", "under"]
