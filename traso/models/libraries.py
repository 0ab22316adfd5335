"""timm and torchvision, once they are known to have a model, and what they say of its preprocessing."""

from types import ModuleType
from typing import Any

from traso.errors import InputError, blame_input, check_choice


def timm_with(name: str) -> ModuleType:
    with blame_input("timm:NAME needs the timm library", "Run: pip install timm"):
        import timm

    # Also keeps out "hf-hub:" and "local-dir:" names, which would fetch or read a configuration.
    check_choice(name.partition(".")[0], timm.list_models(), "timm model")
    if "/" in name or ":" in name:
        raise InputError(f"Expected a timm name such as resnet18.a1_in1k, got {name!r}.")
    return timm


def timm_facts(name: str) -> dict[str, Any]:
    timm = timm_with(name)
    with blame_input(f"timm does not know {name}"):
        config = timm.get_pretrained_cfg(name)
    if config is None:
        return {}
    subset = timm.data.infer_imagenet_subset(config.to_dict())
    return {
        "mean": tuple(config.mean),
        "std": tuple(config.std),
        "input_size": tuple(config.input_size),
        "resize": int(min(config.input_size[1:]) / config.crop_pct),
        "pad": config.crop_pct > 1,
        "interpolation": config.interpolation,
        "squash": check_choice(config.crop_mode, ("center", "squash"), "timm crop mode") == "squash",
        "classes": tuple(timm.data.ImageNetInfo(subset).label_descriptions()) if subset else (),
    }


def torchvision_with(name: str) -> ModuleType:
    from torchvision import models

    check_choice(name, models.list_models(models), "torchvision classifier")
    return models


def torchvision_facts(name: str) -> dict[str, Any]:
    weights = torchvision_with(name).get_model_weights(name).DEFAULT
    steps = weights.transforms()
    return {
        # Their published weights, and so all that is fine-tuned from them, expect this.
        "arguments": {"transform_input": 1} if name in ("googlenet", "inception_v3") else {},
        "mean": tuple(steps.mean),
        "std": tuple(steps.std),
        "input_size": (3, steps.crop_size[0], steps.crop_size[0]),
        "resize": steps.resize_size[0],
        "interpolation": steps.interpolation.value,
        "classes": tuple(weights.meta["categories"]),
    }
