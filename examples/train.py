"""Write the example's checkpoint, samples and ONNX file. Needs torch, onnx and scikit-learn.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak,
UCI Machine Learning Repository).
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from models.digits import build
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

HERE = Path(__file__).parent
HELD_OUT = 297


def train_network(images, labels):
    torch.manual_seed(0)
    model, images, labels = build(), torch.from_numpy(images), torch.from_numpy(labels)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(20):
        for batch in torch.randperm(len(images) - HELD_OUT).split(64):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
    right = model.eval()(images[-HELD_OUT:]).argmax(1) == labels[-HELD_OUT:]
    print(f"network: {right.float().mean():.1%} of the held-out digits")
    torch.save(model.state_dict(), HERE / "checkpoints/digits.pt")


def train_linear(pixels, labels):
    fitted = LogisticRegression(max_iter=1000).fit(pixels[:-HELD_OUT], labels[:-HELD_OUT])
    print(f"linear: {fitted.score(pixels[-HELD_OUT:], labels[-HELD_OUT:]):.1%} of the held-out digits")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        linear (float[batch, 64] pixels) => (float[batch, 10] probabilities) {
            scores = Gemm <transB = 1> (pixels, weight, bias)
            probabilities = Softmax(scores)
        }""")
    for name, values in {"weight": fitted.coef_, "bias": fitted.intercept_}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, HERE / "vendor/linear.onnx")


if __name__ == "__main__":
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    train_network(images, digits.target)
    train_linear(images.reshape(-1, 64), digits.target)
    for index, batch in enumerate(np.split(images[-64:], 4)):
        np.savez_compressed(HERE / f"data/digits-{index}.npz", images=batch)
