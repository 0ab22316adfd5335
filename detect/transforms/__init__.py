"""The image transformations that detectors compare a model's answers under."""
