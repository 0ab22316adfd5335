"""The one place that makes a model fast on a device."""

from traso.runtime.devices import RuntimeOptions
from traso.runtime.runtime import Runtime

__all__ = ["Runtime", "RuntimeOptions"]
