from traso.data.decoding import to_image
from traso.data.pixels import as_bytes


def save_digits(images, folder, *, by_class=False, side=None):
    """Returns the paths, in the order of the images."""
    paths = []
    for row, (pixels, label) in enumerate(zip(as_bytes(images.read().numpy()), images.labels.tolist(), strict=True)):
        paths.append((folder / str(label) if by_class else folder) / f"{row:04d}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        image = to_image(pixels)
        (image.resize((side + row % 3, side)).convert("RGB") if side else image).save(paths[-1])
    return paths
