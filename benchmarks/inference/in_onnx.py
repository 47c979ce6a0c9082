"""The networks as ONNX models, channels first, with the nodes that exporters make."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import inference
from benchmarks.cases import Served, StockModel
from benchmarks.engines import Program


class _Value(NamedTuple):
    name: str
    channels: int


class _Layers(inference.Layers):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def _name(self, operand: Any) -> str:
        if isinstance(operand, _Value):
            return operand.name
        if operand is None:
            return ""
        name = f"weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(operand, np.float32), name))
        return name

    def _node(self, op: str, *operands: Any, channels: int = 0, **attributes: Any) -> _Value:
        name = f"value{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op, list(map(self._name, operands)), [name], **attributes)
        )
        return _Value(name, channels or operands[0].channels)

    def channels(self, x: Any) -> int:
        return x.channels

    def convolve(self, x: Any, kernel: Any, bias: Any, stride: int, groups: int) -> Any:
        taps, operands = len(kernel), [kernel.transpose(3, 2, 0, 1)] + [bias] * (bias is not None)
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        return self._node("Conv", x, *operands, channels=kernel.shape[-1], group=groups, **window)

    def normalise(self, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        return self._node(
            "BatchNormalization", x, scale, bias, mean, variance, epsilon=inference.EPSILON
        )

    def dense(self, x: Any, kernel: Any, bias: Any) -> Any:
        return self._node(
            "Gemm", self._node("Flatten", x), kernel.T, bias, channels=len(bias), transB=1
        )

    def activate(self, x: Any, name: str) -> Any:
        if name == "silu":
            return self.multiply(x, self.activate(x, "sigmoid"))
        return self._node("Clip", x, 0, 6) if name == "relu6" else self._node(name.title(), x)

    def add(self, x: Any, y: Any) -> Any:
        return self._node("Add", x, y)

    def multiply(self, x: Any, y: Any) -> Any:
        return self._node("Mul", x, y)

    def max_pool(self, x: Any, taps: int, padding: int) -> Any:
        return self._node("MaxPool", x, kernel_shape=[taps] * 2, strides=[2, 2], pads=[padding] * 4)

    def mean(self, x: Any) -> Any:
        return self._node("GlobalAveragePool", x)

    def enlarge_and_join(self, x: Any, skip: Any) -> Any:
        larger = self._node("Resize", x, None, [1, 1, 2, 2], mode="linear")
        return self._node("Concat", skip, larger, channels=x.channels + skip.channels, axis=1)


def serialised(case: Served) -> bytes:
    layers, shape = _Layers(), (case.batch, 3, case.size, case.size)
    y = inference.NETWORKS[case.network](layers, _Value("x", 3))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info(y.name, TensorProto.FLOAT, None)]
    graph = helper.make_graph(layers.nodes, case.name, inputs, outputs, layers.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def program(
    case: Served | StockModel, load: Callable[[bytes], Callable[..., np.ndarray]]
) -> Program:
    """`load` compiles a serialised model into a function from its inputs to its output."""
    if isinstance(case, StockModel):
        from benchmarks.stock import torch_serving  # only these models need PyTorch

        return torch_serving.program(case, load=load)
    run, x = load(serialised(case)), np.ascontiguousarray(np.moveaxis(case.images(), -1, 1))
    return Program(lambda: run(x), lambda result: [np.moveaxis(result, 1, -1)], x.nbytes)
