// The part of CUDA C++ that Malus's kernels use, for g++.
#include <stdlib.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define fma __builtin_fma
#define sqrt __builtin_sqrt
#define floor __builtin_floor
#define fabs __builtin_fabs
#define fmaf __builtin_fmaf
#define sqrtf __builtin_sqrtf
#define floorf __builtin_floorf
#define rintf __builtin_rintf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define copysignf __builtin_copysignf
#define expf __builtin_expf
#define logf __builtin_logf
#define tanhf __builtin_tanhf
#define atanf __builtin_atanf
#define abs __builtin_abs

enum Status { SUCCESS, ARGUMENT_MISMATCH, MISALIGNED_ADDRESS, DIVERGENT_BARRIER };
static Status launch_status;
static struct Index { unsigned x, y, z; } gridDim, blockDim, blockIdx, threadIdx;

template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static float __int_as_float(int i) { float f; __builtin_memcpy(&f, &i, 4); return f; }
static int __float_as_int(float f) { int i; __builtin_memcpy(&i, &f, 4); return i; }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1 / __builtin_sqrt(x); }
static int __float2int_rz(float f) {
  return f != f ? 0 : f >= 0x1p31f ? 0x7fffffff : f <= -0x1p31f ? -0x7fffffff - 1 : (int)f;
}
template <class T> static T atomicAdd(T* total, T n) { T old = *total; *total += n; return old; }

// A GPU faults on a vector access that is not aligned to the vector's size.
static void require_alignment(const void* address, unsigned long size) {
  if ((unsigned long)address % size) launch_status = MISALIGNED_ADDRESS;
}
#define DEFINE_VECTOR(name, scalar, ...)                                       \
  struct __align__(sizeof(struct_size_##name)) name {                          \
    scalar __VA_ARGS__;                                                        \
    name() = default;                                                          \
    name(const name& other) { *this = other; }                                 \
    void operator=(const name& other) {                                        \
      require_alignment(this, sizeof(name));                                   \
      require_alignment(&other, sizeof(name));                                 \
      __builtin_memcpy((void*)this, &other, sizeof(name));                     \
    }                                                                          \
  };                                                                           \
  template <class... T> static name make_##name(T... components) {             \
    const scalar values[] = {(scalar)components...};                           \
    name vector;                                                               \
    __builtin_memcpy((void*)&vector, values, sizeof(name));                    \
    return vector;                                                             \
  }
#define DEFINE_VECTOR4(name, scalar) \
  typedef scalar struct_size_##name[4]; DEFINE_VECTOR(name, scalar, x, y, z, w)
typedef float struct_size_float2[2];
DEFINE_VECTOR(float2, float, x, y)
DEFINE_VECTOR4(float4, float)
DEFINE_VECTOR4(char4, signed char)
DEFINE_VECTOR4(uchar4, unsigned char)
DEFINE_VECTOR4(short4, short)
DEFINE_VECTOR4(ushort4, unsigned short)
DEFINE_VECTOR4(int4, int)
DEFINE_VECTOR4(uint4, unsigned)
template <class T> static T __ldg(const T* address) { return *address; }
template <class T> static void __stcs(T* address, T value) { *address = value; }

// In a kernel with barriers, each thread of a block is a coroutine that yields at a barrier.
static const unsigned long STACK_BYTES = 1 << 20;
static ucontext_t scheduler, *running;
static bool at_barrier, barrier_votes, barrier_result;
static int __syncthreads_or(int vote) {
  at_barrier = true;
  barrier_votes |= vote != 0;
  swapcontext(running, &scheduler);
  return barrier_result;
}
static void __syncthreads() { __syncthreads_or(0); }

static void select_thread(unsigned i) {
  threadIdx = {i % blockDim.x, i / blockDim.x % blockDim.y, i / (blockDim.x * blockDim.y)};
}

static void run_coroutines(void (*entry)(), unsigned count, ucontext_t* threads, char* stacks) {
  for (unsigned i = 0; i < count; i++) {
    getcontext(threads + i);
    threads[i].uc_stack = {stacks + i * STACK_BYTES, 0, STACK_BYTES};
    threads[i].uc_link = &scheduler;
    makecontext(threads + i, entry, 0);
  }
  for (unsigned waiting = count; waiting;) {
    waiting = barrier_votes = 0;
    for (unsigned i = 0; i < count; i++) {
      select_thread(i);
      at_barrier = false;
      swapcontext(&scheduler, running = threads + i);
      waiting += at_barrier;
    }
    if (waiting && waiting < count) return (void)(launch_status = DIVERGENT_BARRIER);
    barrier_result = barrier_votes;
  }
}

struct FlushDenormals {  // CuPy compiles everything with -ftz=true.
#ifdef __SSE__
  unsigned before = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

static Status run_grid(void (*entry)(), const Index* shape, bool has_barriers) {
  FlushDenormals flush;
  gridDim = shape[0], blockDim = shape[1], launch_status = SUCCESS;
  const unsigned count = blockDim.x * blockDim.y * blockDim.z;
  ucontext_t* threads = (ucontext_t*)malloc(has_barriers * count * sizeof(ucontext_t));
  char* stacks = (char*)malloc(has_barriers * count * STACK_BYTES);
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        if (has_barriers) run_coroutines(entry, count, threads, stacks);
        else for (unsigned i = 0; i < count; i++) select_thread(i), entry();
  free(threads), free(stacks);
  return launch_status;
}

static void** kernel_arguments;
template <int... I> struct Indices {};
template <class... A, int... I> static void call_kernel(void (*kernel)(A...), Indices<I...>) {
  kernel(*(A*)kernel_arguments[I]...);
}
template <class... A> static void call_kernel(void (*kernel)(A...)) {
  call_kernel(kernel, Indices<__integer_pack((int)sizeof...(A))...>());
}

// Each argument is described by its size, which is negative for a floating-point number.
template <class T> static const long argument_code = sizeof(T);
template <> const long argument_code<float> = -4;
template <> const long argument_code<double> = -8;
template <class... A> static bool match_arguments(void (*)(A...), const long* codes) {
  return ((*codes++ == argument_code<A>) && ...) && !*codes;
}

#define DEFINE_LAUNCHER(kernel, has_barriers)                                               \
  extern "C" int launch_on_host(const Index* shape, void** arguments, const long* codes) {  \
    if (!match_arguments(kernel, codes)) return ARGUMENT_MISMATCH;                          \
    kernel_arguments = arguments;                                                           \
    return run_grid([] { call_kernel(kernel); }, shape, has_barriers);                      \
  }
