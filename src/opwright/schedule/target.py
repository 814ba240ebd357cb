"""What the scheduler and the code generator need to know about a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Groups:
    """The limits of a GPU's work-groups."""

    items: int  # a power of two
    local_bytes: int
    warp: int = 1  # how many work-items can exchange values without local memory


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str  # or the device's name
    features: frozenset[str]  # LLVM's names
    cores: int  # or compute units
    language: str = "llvm"  # or "opencl", or "cuda"
    groups: Groups | None = None  # None asks for CPU schedules
    has_float64: bool = True
    is_aligned: bool = True  # every buffer starts at a multiple of 16 bytes, as CUDA's wide accesses need
    has_ieee_division: bool = True  # float32 quotients and square roots are correctly rounded

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        """Whether generated code may name its instructions."""
        return self.language == "llvm" and self.vector_bytes == 64

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_separate_adders(self) -> bool:
        """Whether additions run on other ports than multiply-adds."""
        return self.cpu.startswith("znver")

    @property
    def has_blas(self) -> bool:
        """Whether large plain matrix products are left to PyTorch."""
        return self.language == "cuda"

    @property
    def vector_bytes(self) -> int:
        if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def most_lanes(self) -> int:
        return 64 if self.language == "llvm" else 16

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or not self.is_x86 else 16


# What source is generated for when there is no device to ask.
ANY_OPENCL_GPU = Target("", "an OpenCL GPU", frozenset(), 32, "opencl", Groups(256, 32 << 10), has_ieee_division=False)
ANY_CUDA_GPU = Target("", "a CUDA GPU", frozenset(), 132, "cuda", Groups(1024, 48 << 10, 32))
