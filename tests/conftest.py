import os
import shutil
import tempfile
import zlib
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

# Set before any kernel is compiled, and inherited by the processes that tests start.
_CACHE = tempfile.TemporaryDirectory(prefix="opwright-tests-")
os.environ["OPWRIGHT_CACHE_DIR"] = os.environ.get("OPWRIGHT_TEST_CACHE_DIR", _CACHE.name)
os.environ["OPWRIGHT_TUNING_FILE"] = os.path.join(_CACHE.name, "tuning.json")
os.environ["OPWRIGHT_SELFTEST_DIR"] = os.path.join(_CACHE.name, "selftest")
os.environ.pop("OPWRIGHT_TUNE", None)
os.environ.pop("OPWRIGHT_EAGER", None)

_PORTABLE = ("compiler", "fuzz", "language", "library", "maths", "plan", "sparse")
_OPENCL_C = ("test_cl_kernel.py", "test_element_wise.py")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "ocl", "cuda"],
        help="run the tests that take the `device` fixture, and those in the folder of that name",
    )
    parser.addoption(
        "--kernels",
        choices=["opencl", "cuda", "emulated-cuda"],
        help="run the tests of the language, the library and the compiler on that back end's kernels",
    )
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run a fixed sample of the tests")


def _has_opencl_driver():
    """One that was installed with the tests must work, so its absence is never a reason to skip."""
    from opwright.backends.opencl import drivers

    return any(metadata.distributions(name="pocl-binary-distribution")) or (find_spec("pyopencl") and drivers.found())


def pytest_configure(config):
    if (config.getoption("device") == "ocl" or config.getoption("kernels") == "opencl") and not _has_opencl_driver():
        pytest.exit("skipped: this machine has no OpenCL driver", 0)
    # Registering a device changes the whole process, so each device has a run of its own.
    if config.getoption("device") == "ocl":
        import opwright.ocl  # noqa: F401
    if "cuda" in (config.getoption("device"), config.getoption("kernels")):
        if not torch.cuda.is_available():
            raise pytest.UsageError("the CUDA tests need an NVIDIA GPU and a CUDA build of PyTorch, and found none.")
        os.environ["OPWRIGHT_CUDA"] = "1"
    if config.getoption("kernels") == "emulated-cuda" and not shutil.which("g++"):
        pytest.exit("skipped: the emulation of CUDA is built with g++", 0)
    if config.getoption("kernels"):
        from staging import stage_through

        stage_through(config.getoption("kernels"))


def pytest_ignore_collect(collection_path, config):
    is_of_device = collection_path.parent.name == "tests" and collection_path.name in ("ocl", "cuda")
    return True if is_of_device and collection_path.name != config.getoption("device") else None


def pytest_collection_modifyitems(config, items):
    if (device := config.getoption("device")) != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames or item.path.parent.name == device]
    if device == "cuda":
        items[:] = [item for item in items if item.path.name not in _OPENCL_C]
    if config.getoption("kernels"):
        items[:] = [i for i in items if i.path.parent.name in _PORTABLE and not i.get_closest_marker("cpu_only")]
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % config.getoption("one_in") == 0]
    if (of_opencl := [item for item in items if item.path.name in _OPENCL_C]) and not _has_opencl_driver():
        for item in of_opencl:
            item.add_marker(pytest.mark.skip(reason="this machine has no OpenCL driver"))


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session", autouse=True)
def _verified():
    """Every kernel that a test compiles passes both verifiers."""
    from opwright.codegen.loop_ir.verifier import verify_function
    from opwright.compiler import kernels
    from opwright.ir.kernel.verifier import verify_kernel
    from opwright.ir.loops import leaves
    from opwright.schedule.cpu.prefetching import Lines

    def lower(kernel, schedule, target, lower=kernels.lower):
        verify_kernel(kernel, schedule.ambient)
        verify_function(function := lower(kernel, schedule, target))
        return function

    def lower_nest(grid, body, *parts, lower_nest=kernels.lower_nest):
        for kernel, schedule in (step for step in leaves(body) if not isinstance(step, Lines)):
            verify_kernel(kernel, schedule.ambient)
        verify_function(function := lower_nest(grid, body, *parts))
        return function

    kernels.lower, kernels.lower_nest = lower, lower_nest


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
