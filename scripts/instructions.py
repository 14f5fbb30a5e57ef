"""Count the kernels' instructions on each kind of vector register: AVX2's ymm and AVX-512's zmm."""

import os
import re
import tempfile

import click
from numba.core.dispatcher import Dispatcher

from petfit.estimation.empirical_bayes.npmle_kernel import load_npmle_kernel
from petfit.sampling.posterior import load_sampler_kernel
from petfit.sampling.shared_proposal.sampler import load_reweighting_kernel


@click.command()
def main() -> None:
    """Compile the three main kernels, and print how many instructions use each kind of register."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PETFIT_CACHE_DIR"] = cache_directory  # cached code cannot be inspected
        for kernel in (load_sampler_kernel("smc"), load_reweighting_kernel(), load_npmle_kernel()):
            assert isinstance(kernel, Dispatcher)
            (assembly,) = kernel.inspect_asm().values()
            counts = {
                register: len(re.findall(rf"(?m)%{register}.*$", assembly))
                for register in ("ymm", "zmm")
            }
            click.echo(f"{kernel.py_func.__name__}: {counts}")


if __name__ == "__main__":
    main()
