"""`python -m jaxops`: prints what is loaded, and checks the kernels on each local device."""

import argparse
import contextlib
import sys
from typing import Any

import jax

import jaxops
from jaxops.diagnostics import self_check
from jaxops.diagnostics.report import table


def _devices() -> list[Any]:
    """The default backend's devices, and beside an accelerator, the CPU."""
    devices = list(jax.local_devices())
    if devices[0].platform != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            devices += jax.local_devices(backend="cpu")
    return devices


def main() -> int:
    """Gives the exit status: 1 if a kernel is wrong, or if no kernel ran."""
    print(f"jaxops {jaxops.__version__}, JAX {jax.__version__}")
    for platform, facts in jaxops.backends().items():
        print(f"\n{platform} backend")
        print(table([("", name, str(fact)) for name, fact in facts.items() if fact is not None]))
    verdicts = set()
    for device in _devices():
        print(f"\n{device}: values and gradients against plain JAX", flush=True)
        width = max(map(len, self_check.CHECKS))
        for name, verdict, detail in self_check.check(device):
            print(f"  {name:<{width}}  {verdict:<6}  {detail}", flush=True)
            verdicts.add(verdict)
    passed = "ok" in verdicts and "FAILED" not in verdicts
    print("\nThe self-check passed." if passed else "\nThe self-check FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m jaxops", description=__doc__).parse_args()
    sys.exit(main())
