"""All that differs between OpenCL C and CUDA C. Most fields are format strings."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.ir import dtypes as t
from opwright.ir.dtypes import DType
from opwright.target import Language


@dataclass(frozen=True)
class Dialect:
    prelude: str
    types: Mapping[DType, str]  # the narrower floats are held as their bits
    long_suffix: str
    kernel: str
    pointer: str
    restrict: str
    local_array: str
    group: str
    item: str
    barrier: str
    barrier_for_buffers: str
    unroll: str
    fail: str
    bitcast: str
    conversions: Mapping[tuple[DType, DType], str]  # the bodies of functions of `x`
    pack: str  # several consecutive elements, moved as one
    pack_lane: str
    pack_of: str
    load_pack: str
    store_pack: str
    packs_need_alignment: bool
    has_pointers: bool  # or else a buffer comes with an offset
    exchange: str = ""
    extreme: str = ""  # the body of a maximum or minimum of the floats `a` and `b`, which may give either zero

    def parameter(self, kind: str, name: str, is_shared: bool = False) -> str:
        """A compiler may move a read through a restricted pointer past a barrier."""
        return self.pointer.format(type=kind) + self.restrict * (not is_shared) + name


_SHARED = {t.BOOL: "bool", t.INT16: "short", t.INT32: "int", t.FLOAT32: "float", t.FLOAT64: "double"}
_BYTES = (t.UINT8, t.FLOAT8_E4M3FN, t.FLOAT8_E5M2)

OPENCL = Dialect(
    prelude="""#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define FUNCTION static inline
#define RARE static __attribute__((noinline))
""",
    types={**_SHARED, t.INT8: "char", t.INT64: "long", t.UINT32: "uint", t.UINT64: "ulong"}
    | dict.fromkeys(_BYTES, "uchar")
    | dict.fromkeys([t.UINT16, t.FLOAT16, t.BFLOAT16], "ushort"),
    long_suffix="L",
    kernel="__kernel __attribute__((reqd_work_group_size({items}, 1, 1))) void {name}",
    pointer="__global {type} *",
    restrict="restrict ",
    local_array="__local {type} {name}[{count}] __attribute__((aligned(16)));",
    group="get_group_id(0)",
    item="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    barrier_for_buffers="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    unroll="#pragma unroll {n}",
    fail="atomic_max(status, {number});",
    bitcast="as_{type}({x})",
    conversions={
        (t.FLOAT16, t.FLOAT32): "return vload_half{n}(0, (const half *)&x);",
        (t.FLOAT32, t.FLOAT16): "ushort{n} y; vstore_half{n}_rte(x, 0, (half *)&y); return y;",
    },
    pack="{type}{n}",
    pack_lane="{x}.s{lane:x}",
    pack_of="({pack})({items})",
    load_pack="vload{n}(0, {pointer})",
    store_pack="vstore{n}({x}, 0, {pointer});",
    packs_need_alignment=False,
    has_pointers=False,
)

CUDA = Dialect(
    prelude="""#define FUNCTION static __device__ __forceinline__
#define RARE static __device__ __noinline__
#if defined(__CUDACC__) && !defined(__CUDACC_RTC__)  // only NVRTC declares it
extern "C" __device__ void __assertfail(const char *, const char *, unsigned, const char *, size_t);
#endif
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T lanes[N]; };
template <class To, class From> FUNCTION To as(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
#ifdef __CUDACC__
FUNCTION float widen_half(unsigned short x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
FUNCTION unsigned short round_half(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
FUNCTION float rough_divide(float a, float b) {
  float y; asm("div.full.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
}
FUNCTION float rough_exp(float x) { return __expf(x); }
FUNCTION float rough_log(float x) { return __logf(x); }
#endif
#if __CUDA_ARCH__ >= 800
template <int N> constexpr int unrolled = N;
#else  // where a full tile would spill
template <int N> constexpr int unrolled = N < 2 ? N : 2;
#endif
FUNCTION unsigned short round_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned short y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
#else
  const unsigned bits = as<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
""",
    types={**_SHARED, t.INT8: "signed char", t.INT64: "long long", t.UINT32: "unsigned"}
    | dict.fromkeys(_BYTES, "unsigned char")
    | {t.UINT64: "unsigned long long", **dict.fromkeys([t.UINT16, t.FLOAT16, t.BFLOAT16], "unsigned short")},
    long_suffix="LL",
    kernel='extern "C" __global__ void __launch_bounds__({items}, {resident}) {name}',
    pointer="{type} *",
    restrict="__restrict__ ",
    local_array="__shared__ __align__(16) {type} {name}[{count}];",
    group="blockIdx.x",
    item="threadIdx.x",
    barrier="__syncthreads();",
    barrier_for_buffers="__syncthreads();",
    unroll="#pragma unroll (unrolled<{n}>)",
    fail='__assertfail("{message}", "an Opwright kernel", 0, "", 1);',
    bitcast="as<{type}>({x})",
    conversions={
        (t.FLOAT16, t.FLOAT32): "return widen_half(x);",
        (t.FLOAT32, t.FLOAT16): "return round_half(x);",
        (t.FLOAT32, t.BFLOAT16): "return round_bfloat(x);",
    },
    pack="Pack<{type}, {n}>",
    pack_lane="{x}.lanes[{lane}]",
    pack_of="{pack}{{{{{items}}}}}",
    load_pack="*(const {pack} *)({pointer})",
    store_pack="*({pack} *)({pointer}) = {x};",
    packs_need_alignment=True,
    has_pointers=True,
    exchange="__shfl_xor_sync(0xffffffffu, {x}, {distance})",
    extreme="""
#if __CUDA_ARCH__ >= 800
  float y; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y;
#else
  return ((b {wins} a) | (b != b)) ? b : a;
#endif
""",
)

DIALECTS = {Language.OPENCL: OPENCL, Language.CUDA: CUDA}
