"""The benchmark runs at tiny sizes, its engines agree, and its figures are right."""

import json
import pathlib
import re
import subprocess
import sys

import pytest

from benchmarks import report


def test_smoke_run(tmp_path):
    suites = ["conv", "attention", "ragged", "pointwise", "model", "stock"]
    cases = ["alexnet_5x5_2groups", "photos_stem", "lrn_size4_beta05", "alexnet", "quickstart_cnn"]
    options = ["--suites", *suites, "--cases", "64_causal", *cases, "--engines", "jaxops", "jax"]
    options += ["--smoke", "--rounds", "2", "--kernel", "direct", "--output", tmp_path]
    root = pathlib.Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "benchmarks", *options], cwd=root, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["suites"]) == suites
    for (row,) in results["suites"].values():
        ours, *others = row["entrants"]
        assert ours["kernels"]
        assert all(other["disagreement"] < 1e-3 for other in others)
    assert "jaxops_conv: direct" in results["suites"]["conv"][0]["entrants"][0]["kernels"]
    accelerated, enabled, plain = results["suites"]["stock"][0]["entrants"]
    assert enabled["kernels"] == accelerated["kernels"]
    assert not plain["kernels"]
    assert plain["compile_seconds"] > 0
    assert "| photos_stem " in (tmp_path / "results.md").read_text(encoding="utf-8")


def test_simulation_smoke_run():
    options = ["--smoke", "--cases", "quickstart_cnn", "--threads", "4", "--losses", "1"]
    command = [sys.executable, "-m", "benchmarks.simulate", *options]
    root = pathlib.Path(__file__).parents[1]
    printed = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout
    assert re.search(r"\| quickstart_cnn \| [\d.]+ \| [\d.]+x, \d+ MiB \|", printed)


def row(name, ours, *torch, jax):
    entrants = [("jaxops", {"seconds": ours}), *(("PyTorch", {"seconds": t}) for t in torch)]
    return {
        "case": {"name": name, "tag": ""},
        "flops": 1e9,
        "bytes": 1e6,
        "entrants": [{"column": c, "variant": ""} | e for c, e in (*entrants, ("JAX", jax))],
    }


@pytest.mark.parametrize(
    "cells",
    [
        "| vs PyTorch, geometric mean | 2 of 16 | 2.00x | at least 2.3x | **no** |",
        "| at least 6x | yes |",
        "| vs PyTorch, least | 2 of 16 | 0.500x | at least 1x | **no** |",
        "| a | 20.0 | 160 | > 1000 | 8.00x | > 50.0x | 50.0 | 50% |",
    ],
)
def test_report(cells):
    machine = {"processor": "", "cores": 2, "flops_per_second": 1e11, "bytes_per_second": 1e10}
    rows = [
        row("a", 0.02, 0.3, 0.16, jax={"abandoned_after": 1}),
        row("b", 0.02, 0.01, 0.04, jax={"seconds": 0.1}),
    ]
    results = {"command": "", "machine": machine, "versions": {}, "suites": {"conv": rows}}
    assert cells in " ".join(report.markdown(results).split())
