"""What the planner, the scheduler and the code generator know about a machine.

Shared code asks for a capability, and never for the kind of device.
"""

from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto

from opwright.matrix_instructions import ON_CPUS, ON_CUDA, MatrixInstruction

_NEST_ITEMS = (64, 256)  # the squares that a tile may have


class Language(StrEnum):
    """The values are part of a tuning file's keys."""

    LLVM = "llvm"
    OPENCL = "opencl"
    CUDA = "cuda"


class Library(Enum):
    BLAS = auto()
    CONVOLUTIONS = auto()  # oneDNN
    CUDNN = auto()


@dataclass(frozen=True)
class WorkGroups:
    """The limits of a device's work-groups."""

    items: int  # a power of two
    shared_bytes: int
    warp: int = 1  # how many work-items can exchange values without shared memory


@dataclass(frozen=True)
class Caches:
    """Sizes in bytes. The defaults are the least that a recent CPU has."""

    first: int = 32 << 10  # of one core
    second: int = 256 << 10  # of one core
    last: int = 4 << 20  # of all the cores


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # or the device's name
    features: frozenset[str]  # LLVM's names
    cores: int  # or compute units
    language: Language = Language.LLVM
    work_groups: WorkGroups | None = None  # without them, each thread runs loops over SIMD registers
    has_float64: bool = True
    is_aligned: bool = True  # every buffer starts at a multiple of 16 bytes, as CUDA's wide accesses need
    has_ieee_division: bool = True  # float32 quotients and square roots are correctly rounded
    caches: Caches = Caches()
    libraries: frozenset[Library] = frozenset()  # those of PyTorch's that may be faster than our kernels
    argument_bytes: int | None = None  # the most that a kernel's parameters may take, if more must be packed
    matrix_instructions: frozenset[MatrixInstruction] = frozenset()
    allows_tf32: bool = False  # a product's float32 operands may be rounded to it
    is_inside_kernel: bool = False  # the plan is one step of a loop in a kernel: nothing is launched between its parts

    # How work is shared out

    @property
    def has_shared_memory(self) -> bool:
        """Whether a tile's operands go through memory that a work-group shares, however they lie in their buffers."""
        return self.work_groups is not None

    @property
    def reduces_cooperatively(self) -> bool:
        """Whether many work-items can share the terms of one result."""
        return self.work_groups is not None

    @property
    def runs_in_lockstep(self) -> bool:
        """Whether all of a kernel's writes need the same loops."""
        return self.work_groups is not None

    @property
    def has_simd_registers(self) -> bool:
        """Whether the lanes of a vector are one register, and so can be shuffled."""
        return self.work_groups is None

    @property
    def calls_blas(self) -> bool:
        return Library.BLAS in self.libraries

    @property
    def without_libraries(self) -> "Target":
        """For the steps of a loop over time, whose tensors lie elsewhere at each. A replay gets the same bits."""
        return replace(self, libraries=frozenset(), matrix_instructions=frozenset())

    @property
    def can_nest_kernels(self) -> bool:
        return self.work_groups is None or self.work_groups.items >= min(_NEST_ITEMS)

    @property
    def inside_kernel(self) -> "Target":
        """One thread, or one work-group. All of a nest's kernels then have exactly its number of work-items."""
        groups = self.work_groups
        groups = groups and replace(groups, items=max(n for n in _NEST_ITEMS if n <= groups.items))
        return replace(self.without_libraries, cores=1, work_groups=groups, is_inside_kernel=True)

    @property
    def workers(self) -> int:
        """How many threads, or work-groups of a nest, run at once."""
        return self.cores * (2 if self.work_groups else 1)

    # What stands between the host and a kernel

    @property
    def has_own_memory(self) -> bool:
        """Then scalars from the host come by value, and the host does the arithmetic on them."""
        return self.language is not Language.LLVM

    @property
    def compiles_slowly(self) -> bool:
        """Whether a driver's compiler comes after ours, so that shorter code is worth a few more variants."""
        return self.language is not Language.LLVM

    # Instructions

    def with_its_instructions(self) -> "Target":
        """A CPU with the matrix instructions that its features and its vectors allow."""
        own = (each for each in ON_CPUS if self.features >= set(each.features) and 4 * each.lanes == self.vector_bytes)
        return replace(self, matrix_instructions=frozenset(own))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        """Whether generated code may name its instructions."""
        return self.language is Language.LLVM and self.vector_bytes == 64

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_separate_adders(self) -> bool:
        """Whether additions run on other ports than multiply-adds."""
        return self.cpu.startswith("znver")

    @property
    def has_special_function_units(self) -> bool:
        return self.language is Language.CUDA

    @property
    def may_relax_division(self) -> bool:
        """Whether the driver's compiler may divide, or take a root, less exactly than IEEE 754 asks."""
        return self.language is Language.OPENCL

    @property
    def has_bessel_library(self) -> bool:
        """Microsoft's C library has them under other names, and less exactly."""
        return self.language is not Language.OPENCL and "windows" not in self.triple

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not self.is_x86

    @property
    def vector_bytes(self) -> int:
        if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def most_lanes(self) -> int:
        return 64 if self.language is Language.LLVM else 16

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.is_x86 else 16


# What source is generated for when there is no device to ask.
ANY_OPENCL_GPU = Target(
    "",
    "an OpenCL GPU",
    frozenset(),
    32,
    Language.OPENCL,
    WorkGroups(256, 32 << 10),
    has_ieee_division=False,
    argument_bytes=1024,
)
ANY_CUDA_GPU = Target(
    "",
    "a CUDA GPU",
    frozenset(),
    132,
    Language.CUDA,
    WorkGroups(1024, 48 << 10, 32),
    libraries=frozenset([Library.BLAS, Library.CUDNN]),
    matrix_instructions=frozenset(ON_CUDA),
)
