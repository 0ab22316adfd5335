"""Deep neural rejection (Sotgiu et al., 2020)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from traso.detect.calibration.fitting import Fitting
from traso.detect.detectors.learning import Arrays, squared_gaps
from traso.detect.detectors.view import View
from traso.errors import InputError

_FOLDS, _MOST_CLASSES = 5, 100
_LAYER_C, _COMBINER_C, _COMBINER_GAMMA = 1.0, 0.1, 1.0


class NeuralRejection:
    """Support vector machines classify three late layers, and a fourth joins them. It doubts what is far from all."""

    def __init__(self, layers: Sequence[str] = ()) -> None:
        self.layers = list(layers)

    def fit(self, fitting: Fitting) -> None:
        self.layers, labels = late_layers(fitting, self.layers), class_places(fitting, "dnr")
        folds = labels.argsort(stable=True).argsort() % _FOLDS
        self.machines, unseen = dict[str, Arrays](), []
        for number, features in enumerate(fitting.features(fitting.images, self.layers, cells=True)):
            gamma = 1 / float(features.shape[1] * features.var().clamp_min(1e-30))
            self.machines[str(number)] = _fit_machines(features, labels, _LAYER_C, gamma)
            # The fourth must learn from scores like those that it will see: of images that the three did not.
            scores = features.new_empty(len(labels), int(labels.max()) + 1)
            for fold in range(_FOLDS):
                others = _fit_machines(features[folds != fold], labels[folds != fold], _LAYER_C, gamma)
                scores[folds == fold] = _margins(others, features[folds == fold])
            unseen.append(scores)
        self.combiner = _fit_machines(torch.cat(unseen, 1), labels, _COMBINER_C, _COMBINER_GAMMA)

    def score(self, view: View) -> Tensor:
        scores = [_margins(self.machines[str(number)], layer.flatten(1)) for number, layer in enumerate(view.cells)]
        return -_margins(self.combiner, torch.cat(scores, 1)).amax(1)


def late_layers(fitting: Fitting, named: Sequence[str]) -> list[str]:
    return fitting.layers(named) if named else fitting.layers()[-3:]


def class_places(fitting: Fitting, method: str) -> Tensor:
    """The labels, counted among the classes that are present."""
    classes, places, counts = fitting.labels.unique(return_inverse=True, return_counts=True)
    if not 2 <= len(classes) <= _MOST_CLASSES or counts.min() < 2:
        raise InputError(
            f"{method} learns each class again, so it needs 2 to {_MOST_CLASSES} classes with two images each in "
            f"the fit part. There are {len(classes)}, and the smallest has {int(counts.min())}. Use another `method`."
        )
    return places


def _fit_machines(features: Tensor, labels: Tensor, c: float, gamma: float) -> Arrays:
    """Fit an SVM for each class against the rest, on one radial kernel."""
    from sklearn.svm import SVC

    kernel, classes = (-gamma * squared_gaps(features, features)).exp().numpy(), int(labels.max()) + 1
    weights, biases = features.new_zeros(len(features), classes), features.new_zeros(classes)
    for label in range(classes):
        machine = SVC(C=c, kernel="precomputed").fit(kernel, (labels == label).numpy())
        weights[torch.tensor(machine.support_).long(), label] = torch.tensor(machine.dual_coef_[0])
        biases[label] = machine.intercept_[0]
    used = weights.any(1)
    return {"vectors": features[used], "weights": weights[used], "biases": biases, "gamma": features.new_tensor(gamma)}


def _margins(machines: Mapping[str, Tensor], features: Tensor) -> Tensor:
    kernel = (-machines["gamma"] * squared_gaps(features, machines["vectors"])).exp()
    return kernel @ machines["weights"] + machines["biases"]
