// Just enough of CUDA to run a generated kernel on the host. Each thread of a block is a coroutine.

struct Dimensions { unsigned x; };
extern "C" {
extern Dimensions threadIdx, blockIdx;
void wait_for_block(int kind);
unsigned long long exchange_in_warp(unsigned long long bits, int distance);
void fail_assertion();
const unsigned (*offer_fragments(const unsigned *six))[6];
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads, blocks)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() wait_for_block(1)
#define __assertfail(...) fail_assertion()
#define memcpy __builtin_memcpy

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  bits = exchange_in_warp(bits, distance);
  memcpy(&x, &bits, sizeof x);
  return x;
}

inline float widen_half(unsigned short x) { _Float16 y; memcpy(&y, &x, 2); return y; }
inline unsigned short round_half(float x) { _Float16 y = x; unsigned short z; memcpy(&z, &y, 2); return z; }

// The layouts are those of the PTX manual's "Matrix Fragments" for m16n8k16 and m16n8k8, element by element.
template <int TERMS, class Widen> void multiply_fragments(float *const (&c)[4], const unsigned (&own)[6], Widen widen) {
  const unsigned (*warp)[6] = offer_fragments(own);
  auto element = [&](int lane, int first, int i) {
    return TERMS == 16 ? widen(warp[lane][first + i / 2] >> 16 * (i % 2) & 0xffff) : widen(warp[lane][first + i]);
  };
  auto a = [&](int row, int k) {
    return TERMS == 16 ? element(row % 8 * 4 + k % 8 / 2, 0, k % 2 + 2 * (row / 8) + 4 * (k / 8))
                       : element(row % 8 * 4 + k % 4, 0, row / 8 + 2 * (k / 4));
  };
  auto b = [&](int k, int column) {
    return TERMS == 16 ? element(column * 4 + k % 8 / 2, 4, k % 2 + 2 * (k / 8)) : element(column * 4 + k % 4, 4, k / 4);
  };
  for (int i = 0, lane = threadIdx.x % 32; i < 4; i++) {
    double sum = *c[i];
    for (int k = 0; k < TERMS; k++) sum += (double)a(lane / 4 + 8 * (i / 2), k) * b(k, lane % 4 * 2 + i % 2);
    *c[i] = sum;
  }
  wait_for_block(5);
}
inline float from_bits(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
#define MMA(type, terms, widened) \
  template <class... U> void mma_##type(float &c0, float &c1, float &c2, float &c3, U... words) { \
    multiply_fragments<terms>({&c0, &c1, &c2, &c3}, {words...}, [](unsigned x) { return widened; }); \
  }
MMA(f16, 16, widen_half(x)) MMA(bf16, 16, from_bits(x << 16)) MMA(tf32, 8, from_bits(x & 0xffffe000))

inline float rough_divide(float a, float b) { return a / b; }
inline float rough_exp(float x) { return __builtin_expf(x); }
inline float rough_log(float x) { return __builtin_logf(x); }

#define MATHS(name) \
  template <class... T> static inline float name(float x, T... more) { return __builtin_##name##f(x, more...); } \
  template <class... T> static inline double name(double x, T... more) { return __builtin_##name(x, more...); }
MATHS(fma) MATHS(sqrt) MATHS(fabs) MATHS(floor) MATHS(ceil) MATHS(trunc) MATHS(rint) MATHS(copysign) MATHS(fmod)
MATHS(exp) MATHS(exp2) MATHS(expm1) MATHS(log) MATHS(log2) MATHS(log10) MATHS(log1p) MATHS(tanh) MATHS(erf)
MATHS(sin) MATHS(cos) MATHS(tan) MATHS(j0) MATHS(j1) MATHS(y0) MATHS(y1)

// As the driver does: `parameters` points at each parameter in turn.
template <int... N> struct Numbers {};
template <class... P, int... N> void call(void (*kernel)(P...), void **parameters, Numbers<N...>) {
  kernel(*(P *)parameters[N]...);
}
template <class... P> void call(void (*kernel)(P...), void **parameters) {
  call(kernel, parameters, Numbers<__integer_pack(int(sizeof...(P)))...>());
}

#ifdef SCHEDULER
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

enum { STACK = 1 << 18, DONE = -1 };
Dimensions threadIdx, blockIdx;
// A context only starts a thread. Jumps do the rest, since they make no system call.
static ucontext_t start;
static jmp_buf scheduler, threads[1024];
static char *stacks[1024];
static int waiting_at[1024], failed;
static unsigned long long offered[1024];
static void (*entry)(void **);
static void **arguments;

void wait_for_block(int kind) {
  waiting_at[threadIdx.x] = kind;
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

unsigned long long exchange_in_warp(unsigned long long bits, int distance) {
  if (distance >= 32) failed = 2;
  offered[threadIdx.x] = bits;
  wait_for_block(2);
  bits = offered[threadIdx.x ^ distance];
  wait_for_block(3);
  return bits;
}

const unsigned (*offer_fragments(const unsigned *six))[6] {
  static unsigned fragments[1024][6];
  memcpy(fragments[threadIdx.x], six, sizeof fragments[0]);
  wait_for_block(4);
  return fragments + threadIdx.x / 32 * 32;
}

void fail_assertion() { failed = failed ? failed : 1; }

static void run_thread() { entry(arguments); wait_for_block(DONE); }

static __attribute__((noinline)) void run_until_it_waits(unsigned n, bool is_new) {
  threadIdx.x = n;
  if (_setjmp(scheduler)) return;
  if (!is_new) _longjmp(threads[n], 1);
  getcontext(&start);
  start.uc_stack = {stacks[n] ? stacks[n] : stacks[n] = (char *)malloc(STACK), 0, STACK};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Gives 1 for a failed assertion, and 2 if the threads of a block disagree on where they wait.
extern "C" int launch(void (*kernel)(void **), unsigned blocks, unsigned count, void **parameters, bool waits) {
  entry = kernel, arguments = parameters, failed = 0;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    if (!waits) {
      for (threadIdx.x = count; threadIdx.x--;) kernel(parameters);
      continue;
    }
    bool is_new = true;
    do {
      // Each warp runs all the way to the block's next barrier, so that one which is missing shows.
      for (int first = (count - 1) / 32 * 32; first >= 0; first -= 32) {
        unsigned end = first + 32 < count ? first + 32 : count;
        bool starts = is_new;
        do {
          for (unsigned n = end; n-- > first;) run_until_it_waits(n, starts);
          starts = false;
          for (unsigned n = first; n < end; n++) if (waiting_at[n] != waiting_at[first]) return 2;
        } while (waiting_at[first] > 1);
      }
      is_new = false;
      for (unsigned n = 0; n < count; n++) if (waiting_at[n] != waiting_at[0]) return 2;
    } while (waiting_at[0] != DONE);
  }
  return failed;
}
#endif
