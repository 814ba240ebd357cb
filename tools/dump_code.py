"""Write the code that is generated for a corpus of ops, for one target, with a file for each op.

It uses the public API alone, so it runs on any commit. `compare_code.py` is its usual caller.
"""

import argparse
import os
import random
import runpy
import sys
from pathlib import Path

import torch
from llvmlite import binding

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

# The triple, the name and the features that LLVM is made to report.
CPUS = {
    "avx2": ("x86_64-unknown-linux-gnu", "znver3", "avx2 fma f16c"),
    "avx512": ("x86_64-unknown-linux-gnu", "icelake-server", "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon"),
}
TARGETS = [*CPUS, "opencl-driver", "opencl-gpu", "cuda"]


def gallery():
    for path in sorted((ROOT / "examples" / "gallery").glob("*.py")):
        names = runpy.run_path(str(path))
        yield f"gallery-{path.stem}", names[path.stem], names["example"]()


def library():
    import opwright as ow

    x, points = torch.randn(512, 768), torch.randn(2, 900, 3)
    arguments = {
        "cube": (x,),
        "leaky_relu": (x, 0.1),
        "swiglu": (x, x),
        "cross_entropy": (x, torch.randint(768, (512,))),
        "rms_norm": (x, x[0]),
        "distance_matrix": (x, x, 1.0),
        "nearest_neighbour": (points, points),
        "knn": (points, points, 4),
        "chamfer_distance": (points, points),
        "gaussian_kernel_product": (points, points, points, 0.5),
        "autograd_proxy": (x, x),
        "quantise_fpx_ste": (x, 4, 3),
    }
    for name, args in arguments.items():
        yield f"library-{name}", getattr(ow, name), args


def strategies():
    from compiler.test_strategies import CASES
    from oracle import formula

    for number, (text, *shapes) in enumerate(CASES):
        yield f"strategy-{number}", formula(text), [torch.randn(shape) for shape in shapes]


def fuzzed(count):
    from fuzz.cases import GAIN
    from fuzz.generator import case_of

    for seed in range(count):
        draw = random.Random(seed)
        if case := case_of((draw.randbytes(96), [draw.randbytes(80) for _ in range(draw.randint(2, 8))])):
            yield f"fuzzed-{seed}", case.body(), [*case.tensors(), GAIN]


def pretend_to_be(triple, name, features):
    binding.get_process_triple, binding.get_host_cpu_name = lambda: triple, lambda: name
    binding.get_host_cpu_features = lambda: dict.fromkeys(features.split(), True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fuzzed", type=int, default=30, help="how many random programs to add")
    options = parser.parse_args()
    os.environ["OPWRIGHT_TUNING_FILE"] = str(options.folder / "untuned.json")
    if options.target in CPUS:
        pretend_to_be(*CPUS[options.target])
    import opwright as ow

    device = "cpu"
    if options.target == "opencl-driver":
        import opwright.ocl

        device = "ocl"
    language = "cpu" if options.target in CPUS else options.target.partition("-")[0]
    options.folder.mkdir(parents=True, exist_ok=True)
    for corpus in (gallery(), library(), strategies(), fuzzed(options.fuzzed)):
        for name, function, args in corpus:
            try:
                moved = [arg.to(device) if isinstance(arg, torch.Tensor) else arg for arg in args]
                text = ow.op(function).source(*moved, target=language)
            except ow.OpwrightError as error:
                text = f"refused with {type(error).__name__}"
            (options.folder / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    main()
