"""BatchNorm made cheap for a frozen model: folded into the convolution before it, or else a scale and a shift."""

from collections import Counter
from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, fx, nn

from traso.models.copying import copy_model
from traso.torch_internals.foreach import foreach

# The name of each BatchNorm, and of the convolution whose output it alone takes, if there is one.
Folds = dict[str, str | None]


class ScaleAndShift(nn.Module):
    """Computes what BatchNorm does in eval mode, with a much quicker backward pass."""

    scale: Tensor
    shift: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones_like(like))
        self.register_buffer("shift", torch.zeros_like(like))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype).view(-1, 1, 1), x, self.scale.to(x.dtype).view(-1, 1, 1))


def find_folds(model: nn.Module) -> Folds:
    """Find each BatchNorm and, if the model can be traced, the convolution to fold it into."""
    folds: Folds = {
        name: None
        for name, module in model.named_modules()
        if type(module) is nn.BatchNorm2d and module.track_running_stats
    }
    try:
        # Tracing can leave proxies in a module's attributes, so it gets a copy.
        nodes = list(fx.Tracer().trace(copy_model(model)).nodes) if folds else []
    except Exception:
        return folds
    calls = {node: str(node.target) for node in nodes if node.op == "call_module"}
    uses = Counter(calls.values())
    once = {node: name for node, name in calls.items() if uses[name] == 1}
    return folds | {
        name: once[before]
        for node, name in once.items()
        if name in folds
        for before in node.all_input_nodes
        if before in once and _is_plain_conv(model.get_submodule(once[before])) and len(before.users) == 1
    }


def _is_plain_conv(module: nn.Module) -> bool:
    # Pruning and weight_norm compute the weight afresh in each pass.
    return type(module) is nn.Conv2d and isinstance(module.weight, nn.Parameter)


def remove_norms(model: nn.Module, folds: Folds) -> None:
    """Give the model its folded form. The weights come from `folded_state`."""
    for norm, conv in folds.items():
        mean = model.get_buffer(f"{norm}.running_mean")
        model.set_submodule(norm, nn.Identity() if conv else ScaleAndShift(mean))
        if conv:
            model.get_submodule(conv).bias = nn.Parameter(torch.zeros_like(mean))


def folded_state(model: nn.Module, folds: Folds) -> dict[str, Tensor]:
    state: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    state |= dict(model.named_buffers(remove_duplicate=False))
    if not folds:
        return state
    # This runs at every training step, so all layers are done in each operation.
    means, variances = ([state[f"{norm}.running_{kind}"] for norm in folds] for kind in ("mean", "var"))
    floors = [cast(nn.BatchNorm2d, model.get_submodule(norm)).eps for norm in folds]

    def each(names: Iterable[str | None], part: str, missing: float) -> Tensor:
        found = [state.get(f"{name}.{part}") for name in names]
        return torch.cat([torch.full_like(m, missing) if t is None else t for t, m in zip(found, means, strict=True)])

    scales = torch.cat([*foreach("add", variances, floors)]).rsqrt() * each(folds, "weight", 1)
    shifts = (each(folds.values(), "bias", 0) - torch.cat(means)) * scales + each(folds, "bias", 0)
    widths = [len(mean) for mean in means]
    for (norm, conv), scale, shift in zip(folds.items(), scales.split(widths), shifts.split(widths), strict=True):
        if conv:
            state |= {f"{conv}.weight": state[f"{conv}.weight"] * scale.view(-1, 1, 1, 1), f"{conv}.bias": shift}
        else:
            state |= {f"{norm}.scale": scale, f"{norm}.shift": shift}
    return state
