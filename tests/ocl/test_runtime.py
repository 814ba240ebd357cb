"""Choosing a device, its memory, and the life of the process."""

import gc
import importlib
import re
from pathlib import Path

import pytest
import torch
from needs import needs_fork
from ocl.processes import run_script

from opwright.backends.opencl import drivers, memory
from opwright.cli import main
from opwright.errors import OpwrightError

MIB = 1 << 20


@pytest.mark.parametrize("package", ["opwright.ocl", "opwright.backends.opencl"])
def test_pytorch_still_has_the_private_names(package):
    internals = importlib.import_module(f"{package}.torch_internals")
    for key in internals.NAMES.keys() - ({"swap_memory"} if torch.__version__ < "2.13" else set()):
        assert internals.private(key) is not None


def test_the_module_describes_the_device():
    assert torch.ocl.is_available()
    assert torch.ocl.device_count() == len(drivers.visible())
    assert torch.ocl.get_device_name("ocl:0") == drivers.visible()[0].name
    with pytest.raises(ValueError, match="ocl device"):
        torch.ocl.synchronize("cpu")


def test_the_accelerator_functions_reach_the_device():
    x = torch.ones(MIB, device="ocl")
    torch.accelerator.synchronize()
    assert torch.accelerator.current_accelerator().type == "ocl"
    assert torch.accelerator.memory_allocated() == torch.ocl.memory_allocated() >= x.nbytes
    del x
    torch.accelerator.empty_cache()
    getattr(torch.accelerator, "empty_host_cache", lambda: None)()
    assert torch.ocl.memory_reserved() == torch.ocl.memory_allocated()


def test_a_buffer_lives_as_long_as_its_last_view_and_is_then_reused():
    torch.ocl.empty_cache()
    torch.ocl.reset_peak_memory_stats()
    before = torch.ocl.memory_allocated()
    x = torch.empty(MIB, device="ocl")
    address, view = x.data_ptr(), x[5:]
    del x
    assert torch.ocl.memory_allocated() == before + 4 * MIB
    del view
    assert torch.ocl.memory_allocated() == before
    assert torch.ocl.memory_reserved() == torch.ocl.max_memory_allocated() == before + 4 * MIB
    assert torch.empty(MIB - 100, device="ocl").data_ptr() == address


def test_an_operator_does_not_keep_the_tensors_of_its_first_call():
    gc.collect()
    before, x = torch.ocl.memory_allocated(), torch.ones(1234, device="ocl")
    (x + x).add_(x)
    del x
    assert torch.ocl.memory_allocated() == before


def test_growing_sizes_do_not_pile_up_in_the_cache():
    torch.ocl.empty_cache()
    torch.ocl.reset_peak_memory_stats()
    for size in range(8, 100):
        torch.empty(size * MIB, dtype=torch.uint8, device="ocl")
    assert torch.ocl.max_memory_reserved() <= 3 * torch.ocl.max_memory_allocated()


def test_out_of_memory_empties_the_cache_collects_garbage_and_only_then_raises():
    torch.ocl.empty_cache()
    torch.ocl.set_per_process_memory_fraction((torch.ocl.memory_allocated() + 10 * MIB) / torch.ocl.mem_get_info()[1])
    try:
        cycle = [torch.empty(MIB, device="ocl"), torch.empty(MIB, device="ocl")]
        cycle[1] = cycle
        del cycle
        kept = torch.ones(2 * MIB, device="ocl")
        with pytest.raises(torch.OutOfMemoryError, match=r"4\.0 MiB were asked for"):
            torch.empty(MIB, device="ocl")
        assert kept[-1].item() == 1
    finally:
        torch.ocl.set_per_process_memory_fraction(1.0)
    for size in (1 << 40, 1 << 61):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, device="ocl")


def test_a_host_address_is_never_taken_for_a_buffer():
    with pytest.raises(RuntimeError, match="on the CPU"):
        memory.BUFFERS[torch.ones(1).data_ptr() >> memory.HANDLE_SHIFT]


def test_a_device_is_chosen_by_number_or_by_name(monkeypatch):
    choose, found = drivers.visible.__wrapped__, drivers.found()
    for wanted, chosen in {str(len(found) - 1): found[-1], found[0].name[:6].upper(): found[0]}.items():
        monkeypatch.setenv("OPWRIGHT_DEVICE", wanted)
        assert choose() == (chosen,)
    for wanted in ("99", "abacus"):
        monkeypatch.setenv("OPWRIGHT_DEVICE", wanted)
        with pytest.raises(OpwrightError, match=rf"OPWRIGHT_DEVICE={wanted} .*\n  0: {re.escape(found[0].name)}"):
            choose()


def test_the_commands_list_and_use_the_device(capsys):
    assert main(["devices"]) == 0
    assert f"ocl:0   {drivers.visible()[0]}" in capsys.readouterr().out
    assert main("run cube 0.3 -2.7 1.2 -5 --device ocl".split()) == 0
    assert capsys.readouterr().out.split()[5:] == "output 0.027 -19.683 1.728 -125 gradient 0.27 21.87 4.32 75".split()
    assert main("run cube 1 --device ocl:9".split()) == 2
    assert "no device ocl:9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("removal", "remedy"),
    [
        ("import pyopencl; pyopencl.get_platforms = list", "a driver that runs on the CPU"),
        pytest.param("sys.modules['pyopencl'] = None", "opwright[opencl]", marks=pytest.mark.slow),
    ],
)
def test_without_a_driver_the_import_works_and_the_first_use_says_what_to_install(removal, remedy):
    assert remedy in run_script(f"""
        import sys, torch, opwright
        assert not hasattr(torch, "ocl") and "pyopencl" not in sys.modules
        {removal}
        import opwright.ocl
        assert not torch.ocl.is_available() and torch.ocl.device_count() == 0
        torch.manual_seed(0)
        torch.ones(1, requires_grad=True).sum().backward()
        try:
            torch.ones(1, device="ocl")
        except opwright.OpwrightError as error:
            print(error)
    """)


@needs_fork
def test_a_process_forks_and_exits_with_work_queued():
    assert (
        run_script("""
        import os, sys, torch
        torch.ones(1, requires_grad=True).sum().backward()  # starts the engine before the device exists
        import opwright.ocl
        x = torch.ones(1000, device="ocl", requires_grad=True)
        (x + x).backward(x.detach())
        assert x.grad.tolist() == [2] * 1000
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=1))) == 4
        if not os.fork():
            for use in (lambda: x + x, lambda: x - x, x.cpu, torch.ocl.synchronize, lambda: x.new_ones(10**6)):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error))
            sys.exit()
        assert os.wait()[1] == 0
        backend = "gloo" if torch.__version__ >= "2.14" or torch.cuda.is_available() else None
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.distributed.destroy_process_group()
        large = torch.ones(1 << 22, device="ocl")
        for _ in range(50):
            large + large
    """).split()
        == ["True"] * 5
    )


@pytest.mark.slow
def test_two_devices_compute_apart_and_exchange_tensors():
    if "Portable" not in drivers.visible()[0].platform:
        pytest.skip("only PoCL can be asked for a second device")
    script = """
        import copy, io, pytest, torch, opwright.ocl
        assert torch.ocl.device_count() == 2
        x = torch.ones(1000, device="ocl:0", requires_grad=True)
        y = x.to("ocl:1") * 3.0
        y.sum().backward()
        file = io.BytesIO()
        torch.save(y.detach(), file)
        twins = [copy.deepcopy(y.detach()), torch.load(io.BytesIO(file.getvalue())), y.new_ones(1) * 3.0]
        assert all(twin.device == torch.device("ocl:1") and twin[0].item() == 3 for twin in twins)
        with pytest.raises(RuntimeError, match="same device"):
            x + y
        print(set(x.grad.tolist()))
    """
    assert run_script(script, POCL_DEVICES="pthread pthread", OPWRIGHT_DEVICE="") == "{3.0}\n"


def test_the_public_names_are_kept_and_documented():
    names = (
        "current_device device device_count empty_cache fallbacks get_device_name get_rng_state get_rng_state_all "
        "initial_seed is_available is_initialized manual_seed manual_seed_all max_memory_allocated max_memory_reserved "
        "mem_get_info memory_allocated memory_reserved memory_stats reset_fallbacks reset_peak_memory_stats set_device "
        "set_per_process_memory_fraction set_rng_state set_rng_state_all synchronize"
    ).split()
    manual = (Path(__file__).parents[2] / "docs" / "device.md").read_text(encoding="utf-8")
    assert torch.ocl.__all__ == names
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.slow
@pytest.mark.skipif(not Path("/etc/OpenCL/vendors/rusticl.icd").exists(), reason="needs Mesa's rusticl")
def test_without_float64_the_remedy_that_the_error_gives_works():
    script = """
        import pytest, torch, opwright as ow, opwright.ocl
        x = torch.arange(4, dtype=torch.float64).to("ocl")
        with pytest.raises(ow.OpwrightError, match=r"no float64.*float\\(\\)"):
            x + 1
        print((x.float() + 1).tolist(), x[::2].contiguous().tolist(), torch.ocl.fallbacks())
    """
    printed = run_script(script, RUSTICL_ENABLE="llvmpipe", OPWRIGHT_DEVICE="rusticl", OPWRIGHT_FALLBACK="silent")
    assert printed == "[1.0, 2.0, 3.0, 4.0] [0.0, 2.0] {'aten::copy_': 1}\n"


def test_under_gpu_schedules_conditions_outlive_a_barrier():
    script = """
        import torch, opwright as ow, opwright.ocl
        def body(x):
            y = (x + x).erfc()
            return (x.abs() * y).sum(0), y.masked_fill(x > 0.5, 2)
        x = torch.randn(8, 51, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close([y.cpu() for y in ow.op(body)(x.to("ocl"))], [y.float() for y in body(x.double())])
    """
    run_script(script, OPWRIGHT_SCHEDULES="gpu")


def test_the_package_has_the_functions_of_pytorch_ocl():
    from opwright.ocl import empty_cache, manual_seed_all, synchronize

    draws = []
    for seed in 3, 3, 4:
        manual_seed_all(seed)
        draws.append(torch.rand(4, device="ocl").tolist())
    assert draws[0] == draws[1] != draws[2]
    torch.empty(1 << 20, device="ocl")
    for device in None, 0, "ocl:0", torch.device("ocl"):
        synchronize(device)
    reserved = torch.ocl.memory_reserved()
    empty_cache()
    assert torch.ocl.memory_reserved() <= reserved - (4 << 20)


def test_safetensors_files_are_loaded_through_the_cpu(tmp_path):
    from safetensors.torch import load_model, save_model

    saved, loaded = torch.nn.Linear(3, 2).to("ocl"), torch.nn.Linear(3, 2).to("ocl")
    save_model(saved, tmp_path / "model")
    load_model(loaded, tmp_path / "model")
    assert loaded.weight.device.type == "ocl" and loaded.weight.tolist() == saved.weight.tolist()
