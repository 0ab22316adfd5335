"""Measure, harden and guard a model of your own, in Python, on scikit-learn's digits.

python examples/own_model.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import traso

EPS = 0.1

torch.manual_seed(0)
digits = load_digits()
everything = TensorDataset(torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target))
training, test = (DataLoader(part, 256) for part in random_split(everything, [0.5, 0.5]))
network = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))

for method in ("standard", "traso"):
    model = traso.train(network, training, method=method, eps=EPS, epochs=20, batch_size=32, augment=False).model
    result = traso.evaluate(model, test, eps=EPS)
    print(f"{method}: clean {result.clean_accuracy}, robust {result.robust_accuracy}")

guard = traso.calibrate(model, test, eps=EPS, fpr=0.05)
guarded = traso.evaluate_guard(guard, test, eps=EPS, adaptive_limit=10)
print(f"false alarms: {guarded.detector.fpr}, guaranteed at most {guard.fpr_bound:.2%}")
print(f"fooled: {guarded.detector.fooled}; and unflagged: {guarded.detector.undetected}")
