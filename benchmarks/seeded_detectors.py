"""Seeded weights and made-up pictures with which torchvision's detectors find dozens of distinct objects.

As initialised, a detector gives every box nearly the same score, so which ones it returns is down to rounding.
"""

from fnmatch import fnmatch

import numpy as np
import torch

PREDICTORS = {
    "rpn.head.cls_logits": (1.5, 0),
    "rpn.head.bbox_pred": (0.2, 0),
    "*.cls_score": (1.2, 0),
    "*.box_predictor.bbox_pred": (1, 0),
    "*.mask_fcn_logits": (2, 0),
    "*.classification_head.cls_logits": (1, -5),
    "*.regression_head.bbox_reg": (0.2, 0.6),
    "*.classification_head.module_list.?": (1.2, 0),
}
"""The standard deviation and the mean that each channel of these layers is given."""


def pictures(count, height, width, seed=0):
    """Rectangles of many sizes and colours, with some noise: [count, 3, height, width], from 0 to 1."""
    random = np.random.default_rng(seed)
    made = np.full((count, 3, height, width), 0.45)
    for picture in made:
        for share in np.geomspace(0.5, 0.03, 150):
            top, left = random.integers([height, width])
            down, across = (random.uniform(0.5, 1.5, 2) * share * [height, width]).astype(int) + 1
            picture[:, top : top + down, left : left + across] = random.random((3, 1, 1))
    return (made + random.normal(0, 0.03, made.shape)).clip(0, 1).astype(np.float32)


def seeded(factory, picture, **arguments):
    """The model, with each layer scaled so that its output on `picture` has a standard deviation of 1, or as above."""
    torch.manual_seed(0)
    model = factory(**arguments).eval().requires_grad_(False)
    hooks = {}

    def rescale(name):
        def hook(layer, inputs, output):
            hooks.pop(name).remove()
            spread, mean = next((each for glob, each in PREDICTORS.items() if fnmatch(name, glob)), (1, None))
            if mean is not None:
                channel_means = output.transpose(0, 1).flatten(1).mean(dim=1)
                output = output - channel_means.reshape(-1, *[1] * (output.dim() - 2))
            factor = spread / output.std()
            layer.weight *= factor
            if mean is not None:
                layer.bias.copy_(mean - channel_means * factor)
            return layer.forward(*inputs)

        return hook

    for name, layer in model.named_modules():
        if name.endswith(".bn3"):
            layer.weight.fill_(0.25)  # a residual branch adds little, as in a trained network
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            layer.weight.normal_(0, 0.05)
            if layer.bias is not None:
                layer.bias.zero_()
            hooks[name] = layer.register_forward_hook(rescale(name))
    model([torch.as_tensor(picture).to(next(model.parameters()).device)])
    return model
