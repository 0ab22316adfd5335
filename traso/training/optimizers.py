"""SGD, AdamW and Muon behind one interface, whose rate can change within a CUDA graph."""

import statistics
from typing import Any

import torch
from torch import Tensor, nn

from traso.training.muon import Muon
from traso.training.recipe import Recipe

# Under Muon, the last layer has AdamW at this share of the rate.
_OF_HEAD = 0.15
_SECOND_MOMENTUM = 0.99
_MUON = {"lr": 0.07, "weight_decay": 0.015}
_MUON_FINE_TUNING = {"lr": 0.015, "weight_decay": 0.0, "adamw_share": 0.075}
# BatchNorm undoes much of what a long step does to the scale of a layer's output. Without it, steps must be shorter.
_WITHOUT_BATCHNORM = 0.4
# AdamW's rate, as a share of the root mean square of the median weight matrix; and that size, if there is none.
_ADAMW_STEP, _USUAL_WEIGHT = 0.03, 0.03


class Optimizer:
    """Descends the gradients of a model's weights. `head` is its last layer, which Muon leaves to AdamW."""

    def __init__(self, model: nn.Module, head: nn.Module | None, recipe: Recipe, dtype: torch.dtype) -> None:
        self._model, weights = model, [weight for weight in model.parameters() if weight.requires_grad]
        self._on_gpu = on_gpu = weights[0].is_cuda
        of_head = set(head.parameters()) if head else set()
        hidden = _hidden_matrices(model, of_head) if recipe.optimizer == "muon" else []
        self._muon = Muon(hidden, recipe.momentum, recipe.weight_decay, dtype)
        if recipe.optimizer == "sgd":
            groups = [{"params": weights, "share": 1, "weight_decay": recipe.weight_decay}]
            self._torch: torch.optim.Optimizer = torch.optim.SGD(
                groups, recipe.lr, recipe.momentum, foreach=not on_gpu, fused=on_gpu
            )
            for weight in weights:
                # The fused step fails on a weight whose first gradient comes later than the others'.
                self._torch.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            return
        if recipe.optimizer == "muon":
            taken = of_head | set(hidden)
            groups = [
                {"params": [weight for weight in weights if weight in of_head], "share": _OF_HEAD},
                {"params": [weight for weight in weights if weight not in taken], "share": recipe.adamw_share},
            ]
        else:
            groups = [
                {"params": [w for w in weights if w.ndim > 1], "share": 1, "weight_decay": recipe.weight_decay},
                {"params": [w for w in weights if w.ndim <= 1], "share": 1},
            ]
        betas, fused = (recipe.momentum, _SECOND_MOMENTUM), weights[0].device.type in ("cpu", "cuda")
        self._torch = torch.optim.AdamW(groups, recipe.lr, betas, weight_decay=0, fused=fused, capturable=on_gpu)

    def zero_grad(self) -> None:
        self._model.zero_grad()

    def step(self, rate: Tensor) -> None:
        for group in self._torch.param_groups:
            group["lr"] = group["share"] * (rate if self._on_gpu else float(rate))
        self._torch.step()
        self._muon.step(rate)

    def forget_momentum(self) -> None:
        kept = [own[key] for own in self._torch.state.values() for key in ("momentum_buffer", "exp_avg") if key in own]
        for velocity in (*kept, *self._muon.velocities):
            velocity.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"torch": self._torch.state_dict()["state"], "muon": self._muon.velocities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._torch.load_state_dict(self._torch.state_dict() | {"state": state["torch"]})
        for velocity, saved in zip(self._muon.velocities, state["muon"], strict=True):
            velocity.copy_(saved)


def suitable_settings(optimizer: str, model: nn.Module | None, *, fine_tuning: bool) -> dict[str, Any]:
    """The rate, decay and schedule of AdamW or Muon for this model. They take the place of a method's own for SGD."""
    layers = list(model.modules()) if model else [nn.BatchNorm2d(1)]
    if optimizer == "adamw":
        matrices = [own.detach().float() for layer in layers for own in layer.parameters(recurse=False) if own.ndim > 1]
        size = statistics.median([float(own.square().mean().sqrt()) for own in matrices] or [0]) or _USUAL_WEIGHT
        # Rounded, so that a run that is resumed on another machine has the same recipe.
        return {"lr": float(f"{_ADAMW_STEP * size:.2g}"), "weight_decay": 0.05, "schedule": "linear"}
    settings = _MUON_FINE_TUNING if fine_tuning else _MUON
    has_batchnorm = any(isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm) for layer in layers)
    return settings | {
        "lr": round(settings["lr"] * (1 if has_batchnorm else _WITHOUT_BATCHNORM), 4),
        "schedule": "linear",
    }


def _hidden_matrices(model: nn.Module, of_head: set[nn.Parameter]) -> list[Tensor]:
    """The weights that multiply a layer's input, but for those of the first layer and the last."""
    matrices = {
        weight: None
        for path, layer in model.named_modules()
        if not isinstance(layer, nn.Embedding | nn.LayerNorm)
        for name, weight in layer.named_parameters(path, recurse=False)
        if "weight" in name and weight.ndim > 1 and min(len(weight), weight[0].numel()) > 1
    }
    return [weight for weight in list(matrices)[1:] if weight.requires_grad and weight not in of_head]
