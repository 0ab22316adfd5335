"""Finding near-copies, such as the frames of a clip or the shots of a burst.

No fixed distance tells them from images that are merely alike: two digits can be closer than two frames. So a group
must also stand apart, with its members far closer to one another than to any other image.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor
from torch.nn import functional as F

from traso.callbacks import Progress, no_progress
from traso.data.images import Images
from traso.data.pixels import Array
from traso.seeds import generator

_SIDE, _BLOCK_VALUES = 8, 1 << 21
_FLAT = 0.01  # the contrast below which a thumbnail is not stretched, since it would be all noise
# A group's longest link is at most this share of the distance to the nearest other image. A pair, which chance
# makes more often, gets half of it.
_APART = 0.55
# That link, between thumbnails of length one. A large group needs short links, or a whole class could pass as one.
_LONGEST, _ALWAYS_SHORT, _LINK_TIMES_SIZE = 0.4, 0.05, 16
_LEAF, _TREES = 256, 6


def near_copy_groups(images: Images, progress: Progress = no_progress) -> Tensor:
    """Number the images so that copies and near-copies share a number. Their order changes no group."""
    _, first, places = np.unique(images.keys.numpy(), return_index=True, return_inverse=True)
    thumbnails = _thumbnails(images, progress)[torch.from_numpy(first)]
    return _isolated_clusters(_spanning_links(thumbnails), len(first))[places]


def shrunk(pixels: Tensor) -> Tensor:
    """Shrink images to the size at which they are compared, so that these may stand in for them."""
    return F.interpolate(pixels, [min(side, _SIDE) for side in pixels.shape[2:]], mode="bilinear", antialias=True)


def _thumbnails(images: Images, progress: Progress) -> Tensor:
    """Shrink each image, which takes out noise and small shifts, and take out its brightness and contrast."""
    shape, done = images.shape, 0
    found = torch.empty(len(images), shrunk(torch.zeros(1, *shape)).numel())
    for block in images.blocks(max(1, _BLOCK_VALUES // int(np.prod(shape)))):
        small = shrunk(block.read()).flatten(1)
        least = _FLAT * small.shape[1] ** 0.5
        found[done : done + len(block)] = F.normalize(small - small.mean(1, keepdim=True), eps=least)
        progress("finding near-copies", done := done + len(block), len(images))
    return found


def _spanning_links(points: Tensor) -> list[tuple[float, int, int]]:
    """Find nearly the minimum spanning tree, shortest link first, from those of the leaves of random trees."""
    random, rows = generator("near-copies"), torch.arange(len(points))
    trees = range(1 if len(points) <= _LEAF else _TREES)
    leaves = [_leaf_links(points, leaf) for _ in trees for leaf in _leaves(points, rows, random)]
    ends, lengths = (np.concatenate(parts, -1) for parts in zip(*leaves, strict=True))
    # A sparse matrix would add up the copies of a link.
    once = np.unique(ends[0] * len(points) + ends[1], return_index=True)[1]
    tree = minimum_spanning_tree(coo_array((lengths[once], ends[:, once]), (len(points),) * 2)).tocoo()
    return sorted(zip(tree.data.tolist(), tree.row.tolist(), tree.col.tolist(), strict=True))


def _leaves(points: Tensor, rows: Tensor, random: torch.Generator) -> Iterator[Tensor]:
    """Halve the rows, across the line between two of their points, until few are left."""
    if len(rows) <= _LEAF:
        yield rows
        return
    start, end = points[rows[torch.randperm(len(rows), generator=random)[:2]]]
    heights = torch.cat([points[part] @ (end - start) for part in rows.split(4 * _LEAF)])
    for half in rows[heights.argsort(stable=True)].chunk(2):
        yield from _leaves(points, half, random)


def _leaf_links(points: Tensor, rows: Tensor) -> tuple[Array, Array]:
    own = points[rows].double()
    # To SciPy a length of zero is no link.
    tree = minimum_spanning_tree((torch.cdist(own, own) + 1e-6).triu(1).numpy()).tocoo()
    return rows.numpy()[np.stack([tree.row, tree.col])], tree.data


def _isolated_clusters(links: list[tuple[float, int, int]], count: int) -> Tensor:
    """Join the points by single linkage, and keep the largest clusters that are tight and stand apart."""
    clusters, longest, groups = DisjointSet(range(count)), [0.0] * count, torch.arange(count)

    def settle(root: int, gap: float) -> None:
        size = clusters.subset_size(root)
        allowed = min(max(_LINK_TIMES_SIZE / size, _ALWAYS_SHORT), _LONGEST, _APART * (1 - 1 / size) * gap)
        if 1 < size < count and longest[root] <= allowed:
            groups[list(clusters.subset(root))] = root

    for length, one, other in links:
        settle(clusters[one], length)
        settle(clusters[other], length)
        clusters.merge(one, other)
        longest[clusters[one]] = length
    for root in {clusters[point] for point in range(count)}:
        settle(root, np.inf)
    return groups
