"""Tiny ONNX models. Each is a pointwise linear map, so padding and tiles cannot change its answer."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import softmax


def weights(classes=3, channels=3, seed=0):
    return np.random.default_rng(seed).normal(0, 4, (classes, channels)).astype(np.float32)


def probabilities(pixels, **options):
    """`(K, *spatial)` for `(*spatial, C)` inputs, in float64."""
    logits = np.moveaxis(pixels @ weights(**options).astype(float).T, -1, 0)
    return softmax(logits if len(logits) > 1 else np.concatenate([0 * logits, logits]), axis=0)


def step(operator, *constants, **attributes):
    return operator, constants, attributes


def save(path, shape=("n", 3, "h", "w"), *, then=(), outputs=None, dtype="float32", last=False, **options):
    """`then` are steps after the logits. `outputs` has such steps for each of several outputs."""
    nodes, tensors = [], []

    def add(value, steps):
        for operator, constants, attributes in steps:
            names = [f"constant{len(tensors) + index}" for index in range(len(constants))]
            tensors.extend(map(numpy_helper.from_array, map(np.asarray, constants), names))
            nodes.append(helper.make_node(operator, [value, *names], [f"value{len(nodes)}"], **attributes))
            value = nodes[-1].output[0]
        return value

    rank, matrix = len(shape), weights(**options)
    steps = [step("Cast", to=onnx.TensorProto.FLOAT)]
    steps += [step("Div", np.float32(255))] * (dtype == "uint8")
    steps += [step("Transpose", perm=[0, rank - 1, *range(1, rank - 1)])] * last
    logits = add("image", [*steps, step("Conv", matrix.reshape(*matrix.shape, *[1] * (rank - 2)))])
    outputs = outputs or {"y": then}
    for name, steps in outputs.items():
        nodes.append(helper.make_node("Identity", [add(logits, steps)], [name]))
    image = helper.make_tensor_value_info("image", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    graph = helper.make_graph(nodes, "tiny", [image], [onnx.ValueInfoProto(name=n) for n in outputs], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path
