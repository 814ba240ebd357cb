"""Runs Python for Linux aarch64 under QEMU, with these arguments. The first run sets it up in build/arm.

It needs Debian or a system like it, with qemu-user and gcc-aarch64-linux-gnu.
"""

import compileall
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict

import foreign_wheels
from foreign_wheels import ROOT

HOME = ROOT / "build" / "arm"
SYSTEM, PACKAGES, STAND_INS = HOME / "root", HOME / "packages", HOME / "stand-ins"
GCC = "aarch64-linux-gnu-gcc"
_NVIDIA = re.compile(r"lib(cu|nv(?!pl)|nccl)")  # NVPL is the BLAS for the CPU, and comes with PyTorch
_CPU_INFO = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def unpack_python():
    """With a package database of its own, so that this machine's is left alone."""
    state = HOME / "apt"
    write(state / "status", "")
    for folder in "lists", "archives":
        (state / folder / "partial").mkdir(parents=True)
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Dir::State::status": state / "status"}
    settings |= {"Dir::State": state, "Dir::Cache": state, "Debug::NoLocking": 1}
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    output(*apt, "update")
    output(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in (state / "archives").glob("*.deb"):
        output("dpkg", "-x", package, SYSTEM)
    if not (SYSTEM / "lib").exists():
        (SYSTEM / "lib").symlink_to("usr/lib")
    return (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")


def describe_two_cores():
    """Of a Neoverse N1. PyTorch and LLVM read these files, and QEMU would show them this machine's."""
    write(SYSTEM / "proc/cpuinfo", _CPU_INFO.format(0) + _CPU_INFO.format(1))
    cpus = SYSTEM / "sys/devices/system/cpu"
    for name, text in {"possible": "0-1", "present": "0-1", "online": "0-1", "kernel_max": "1"}.items():
        write(cpus / name, text + "\n")
    for core in "cpu0", "cpu1":
        write(cpus / core / "regs/identification/midr_el1", "0x00000000413fd0c1\n")


def build_stand_ins(packages, folder, gcc=GCC):
    """PyPI's PyTorch links to gigabytes of NVIDIA's libraries. Empty ones with the same symbols let it load."""
    symbols, defined, unversioned = defaultdict(lambda: defaultdict(set)), set(), set()
    for library in (packages / "torch" / "lib").glob("*.so*"):
        text = output("readelf", "--wide", "--dynamic", "--dyn-syms", "--version-info", library)
        owners = {}
        for name in filter(_NVIDIA.match, re.findall(r"\(NEEDED\).*\[(.*)\]", text)):
            symbols[name]
        for name, versions in re.findall(r"File: (\S+).*\n((?:.*Name: .*\n)+)", text):
            owners |= dict.fromkeys(re.findall(r"Name: (\S+)", versions), name)
        for section, symbol, version in re.findall(r" (?:GLOBAL|UNIQUE|WEAK) +\w+ +(\w+) ([^@\s]+)@*(\S*)", text):
            if section != "UND":
                defined.add(symbol)
            elif not version:
                unversioned.add(symbol)
            elif _NVIDIA.match(owners[version]):
                symbols[owners[version]][version].add(symbol)
    loose = {symbol for symbol in unversioned - defined if re.match(r"_*(Z\d+)?(cu|nv|nccl)", symbol)}
    for name, versions in symbols.items():
        script = [f"{version} {{ global: {'; '.join(names)}; }};" for version, names in versions.items()]
        write(folder / "versions", "\n".join(script))
        # Each reports CUDA's error for a missing driver.
        source = "".join(f"int {symbol}() {{ return 35; }}\n" for symbol in loose.union(*versions.values()))
        flags = [f"-Wl,-soname,{name}", *[f"-Wl,--version-script={folder / 'versions'}"] * bool(script)]
        output(gcc, "-shared", "-nostdlib", "-fPIC", *flags, "-xc", "-", "-o", folder / name, input=source)


def write_launcher():
    """It is Python's `sys.executable` too, so that the tests can start more processes."""
    variables = {"LD_LIBRARY_PATH": STAND_INS, "PYTHONHOME": SYSTEM / "usr", "PYTHONPATH": f"{ROOT / 'src'}:{PACKAGES}"}
    command = ["qemu-aarch64", "-L", SYSTEM, "-0", HOME / "python"]
    command += [part for name, value in variables.items() for part in ("-E", f"{name}={value}")]
    line = shlex.join(map(str, [*command, SYSTEM / "usr/bin/python3"]))
    write(HOME / "python", f'#!/bin/sh\nexport QEMU_CPU="${{QEMU_CPU:-neoverse-n1}}"\nexec {line} "$@"\n')
    (HOME / "python").chmod(0o755)


def set_up():
    shutil.rmtree(HOME, ignore_errors=True)
    version = unpack_python()
    describe_two_cores()
    platforms = [f"manylinux{age}_aarch64" for age in ("_2_28", "_2_27", "_2_17", "2014")]
    foreign_wheels.install(PACKAGES, version, platforms, {"platform_machine": "aarch64"})
    build_stand_ins(PACKAGES, STAND_INS)
    if version == sysconfig.get_python_version():  # bytecode is the same everywhere, and far quicker to make here
        for folder in SYSTEM / "usr/lib" / f"python{version}", PACKAGES:
            compileall.compile_dir(folder, quiet=2, rx=re.compile("/(tests?|_internal|_inductor|onnx|setuptools)/"))
    write_launcher()


def main():
    if missing := [tool for tool in ("apt-get", "qemu-aarch64", GCC) if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    if not (HOME / "python").exists():
        set_up()
    os.execv(HOME / "python", ["python", *sys.argv[1:]])


if __name__ == "__main__":
    main()
