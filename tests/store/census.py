"""A kind of artifact that traso does not have: how many images of each class a dataset holds."""

from traso.store.hdf5.registry import Kind
from traso.store.hdf5.schema import Schema


class _Settings(Schema):
    split: str


def _layout(settings, arrays):
    yield "counts", "int classes"


def write_census(writer, split, counts):
    writer.put("counts", counts)
    writer.settings["split"] = split
    writer.results["n"] = int(counts.sum())


KIND = Kind(_layout, _Settings, required_inputs=("dataset",))
