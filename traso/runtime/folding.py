"""BatchNorm folded into the convolution before it."""

from collections import Counter

from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from traso.runtime.copying import copy_model

# The name of each convolution, and of the BatchNorm that alone takes its output.
Folds = dict[str, str]


def find_folds(model: nn.Module) -> Folds:
    """Empty where the model cannot be traced."""
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return {}
    try:
        # Tracing can leave proxies in a module's attributes, so it gets a copy.
        graph = fx.Tracer().trace(copy_model(model))
    except Exception:
        return {}
    calls = [node for node in graph.nodes if node.op == "call_module"]
    uses = Counter(node.target for node in calls)
    modules = {node: model.get_submodule(str(node.target)) for node in calls if uses[node.target] == 1}
    return {
        str(before.target): str(node.target)
        for node, module in modules.items()
        if type(module) is nn.BatchNorm2d and module.track_running_stats
        for before in node.all_input_nodes
        if type(modules.get(before)) is nn.Conv2d and len(before.users) == 1
    }


def remove_norms(model: nn.Module, folds: Folds) -> None:
    """Give the model its folded form. The weights come from `folded_state`."""
    for conv_name, norm_name in folds.items():
        conv = model.get_submodule(conv_name)
        assert isinstance(conv, nn.Conv2d)
        conv.bias = nn.Parameter(conv.weight.new_zeros(conv.out_channels))
        model.set_submodule(norm_name, nn.Identity())


def folded_state(model: nn.Module, folds: Folds) -> dict[str, Tensor]:
    state = dict(model.named_parameters()) | dict(model.named_buffers())
    for conv_name, norm_name in folds.items():
        conv, norm = model.get_submodule(conv_name), model.get_submodule(norm_name)
        assert isinstance(conv, nn.Conv2d)
        assert isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None
        assert norm.running_var is not None
        state[f"{conv_name}.weight"], state[f"{conv_name}.bias"] = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
    return state
