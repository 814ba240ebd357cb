"""What the scheduler and the code generator need to know about a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]  # LLVM's names
    cores: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_separate_adders(self) -> bool:
        """Whether additions run on other ports than multiply-adds."""
        return self.cpu.startswith("znver")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or not self.is_x86 else 16
