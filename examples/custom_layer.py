"""Writes a layer in NumPy, trains it inside a model, and prints the model's sizes and pipelines."""

import numpy as np

import fastops as fo


class PReLU(fo.Layer):
    """x where x > 0, else x times a slope that each feature learns."""

    def __init__(self, features: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.slope = fo.Parameter(np.full(features, 0.25, self.dtype))

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        return np.where(x > 0, x, self.slope.data * x)

    def backward(self, dy: np.ndarray, *, need_dx: bool = True, accumulate: bool = False) -> np.ndarray | None:
        grad = (dy * np.minimum(self.x, 0)).sum(0)
        self.slope.grad = grad + self.slope.grad if accumulate and self.slope.grad is not None else grad
        return np.where(self.x > 0, dy, self.slope.data * dy) if need_dx else None


fo.seed(0)
model = fo.Sequential(
    fo.FC(2, 32, name="fc1"),
    PReLU(32, name="prelu"),
    fo.FC(32, 16, name="fc2"),
    fo.Softplus(),
    fo.FC(16, 1, name="fc3"),
)
optimizer = fo.Adam(model.parameters(), lr=0.01)
x = np.random.default_rng(0).uniform(-1, 1, (256, 2)).astype(np.float32)
for step in range(301):
    loss, grad = fo.mse_loss(model(x), x[:, :1] * x[:, 1:])
    model.backward(grad, need_dx=False)
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss:.5f}")

print("\nsizes", *(layer.size_info() for layer in model), sep="\n")
print("\nforward", model.pipeline_fwd, "\nbackward", model.pipeline_bwd, sep="\n")
