"""The CUDA functions `divide`, `take_reciprocal` and `take_root`, in two versions."""

_GENERIC = """
template <class T> __device__ __forceinline__ T divide(T a, T b) { return a / b; }
template <class T> __device__ __forceinline__ T take_reciprocal(T b) { return 1 / b; }
__device__ __forceinline__ double take_root(double x) { return sqrt(x); }
"""

_IEEE_ROOT = """
__device__ __forceinline__ float take_root(float x) { return sqrtf(x); }
"""

# Newton steps turn 0, infinity and NaN into NaN. For those, the hardware's estimate is exact.
_BRANCHLESS_FLOAT32 = """
__device__ __forceinline__ float refine_reciprocal(float b, float estimate) {
  return fmaf(estimate, fmaf(-b, estimate, 1.0f), estimate);
}
__device__ __forceinline__ float take_reciprocal(float b) {
  const float estimate = __fdividef(1.0f, b), refined = refine_reciprocal(b, estimate);
  return refined == refined ? refined : estimate;
}
__device__ __forceinline__ float divide(float a, float b) {
  const float estimate = __fdividef(1.0f, b), reciprocal = refine_reciprocal(b, estimate);
  const float first = a * reciprocal, refined = fmaf(fmaf(-b, first, a), reciprocal, first);
  return fabsf(refined) > 0.0f ? refined : a * estimate;
}
__device__ __forceinline__ float take_root(float x) {
  const float estimate = rsqrtf(x), first = x * estimate;
  const float refined = fmaf(fmaf(-first, first, x), 0.5f * estimate, first);
  return (refined != refined) & (x >= 0.0f) ? x : refined;
}
"""

IEEE_ARITHMETIC = _GENERIC + _IEEE_ROOT
"""The compiler's own operations. Each branches to a subroutine for extreme exponents."""

BRANCHLESS_ARITHMETIC = _GENERIC + _BRANCHLESS_FLOAT32
"""For filters, where those branches would keep a thread from overlapping its pixels' arithmetic.

Results are rounded as in IEEE 754 if each operand is 0, not finite, or from 1e-30 to 8e37 in size.
"""
