"""What it costs to start serving a saved model: time to the first answer, to each further shape,
and memory. Each measurement is a fresh process, and the engines take turns.
"""

import argparse
import functools
import multiprocessing
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks import inference, report
from benchmarks.cases import Served
from benchmarks.worker import resident_bytes

FURTHER_BATCHES = 2, 3, 4


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _save_ours(case: Served, path: pathlib.Path) -> None:
    import jaxops
    from benchmarks.inference import in_jax

    jaxops.save(path, jaxops.freeze(in_jax.network(case)), in_jax.any_images())


def _save_onnx(case: Served, path: pathlib.Path) -> None:
    from benchmarks.inference import in_onnx

    path.write_bytes(in_onnx.serialised(case))


def _start_ours(case: Served, path: pathlib.Path) -> dict[str, float]:
    import jax

    import jaxops

    # JAX's own memory includes its compiler's.
    jax.jit(lambda x: jax.nn.softmax(x @ x))(np.ones((8, 8), np.float32)).block_until_ready()
    images, before, start = case.images(), resident_bytes("VmRSS"), time.perf_counter()
    model = jaxops.load(path)
    model(images).block_until_ready()
    found = {"first answer (s)": time.perf_counter() - start}
    found["resident / file"] = (resident_bytes("VmRSS") - before) / path.stat().st_size
    held = sum(array.nbytes for array in jax.live_arrays())
    shapes = (jax.ShapeDtypeStruct((n, *images.shape[1:]), np.float32) for n in FURTHER_BATCHES)
    times = [_seconds(functools.partial(model.warm_up, shape)) for shape in shapes]
    found["further shape (s)"] = statistics.median(times)
    found["further weights (MiB)"] = (sum(a.nbytes for a in jax.live_arrays()) - held) / 2**20
    return found


def _start_onnx(case: Served, path: pathlib.Path) -> dict[str, float]:
    from benchmarks.engines.onnxruntime_engine import load

    images = np.ascontiguousarray(np.moveaxis(case.images(), -1, 1))
    return {"ONNX Runtime's first answer (s)": _seconds(lambda: load(str(path))(images))}


def _alone(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=inference.NETWORKS, default=["resnet50"])
    parser.add_argument("--rounds", type=int, default=7)
    options, lines = parser.parse_args(), []
    for case in (c for c in inference.CASES if c.batch == 1 and c.network in options.networks):
        with tempfile.TemporaryDirectory() as folder:
            ours, onnx = pathlib.Path(folder, "model.jaxops"), pathlib.Path(folder, "model.onnx")
            _alone(_save_ours, case, ours)
            _alone(_save_onnx, case, onnx)
            rounds = [
                _alone(_start_ours, case, ours) | _alone(_start_onnx, case, onnx)
                for _ in range(options.rounds)
            ]
        medians = {name: f"{statistics.median(r[name] for r in rounds):.2f}" for name in rounds[0]}
        lines.append({"case": case.network} | medians)
    print(report.table(lines))


if __name__ == "__main__":
    main()
