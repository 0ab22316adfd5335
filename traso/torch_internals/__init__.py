"""All the code that calls private parts of torch, which any release of it may change."""

import os


def operators_allowed() -> bool:
    """Whether private operators may compute. Public ones give the same results, up to rounding, more slowly."""
    return os.environ.get("TRASO_NO_PRIVATE_OPS", "") in ("", "0")
