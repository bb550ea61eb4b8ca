// Vectors as wide as the instruction set that this file is compiled for, and the one inner loop.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define MVJAX_INLINE [[gnu::always_inline]] inline
#define MVJAX_INLINE_LAMBDA __attribute__((always_inline))
#define MVJAX_UNROLL _Pragma("GCC unroll 16")

namespace mvjax {

// A product keeps kOutputs × kVectors sums in registers, and needs a few more for its operands.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kVectors = 3;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kVectors = 4;
#else
constexpr int kVectorBytes = 16, kVectors = 3;
#endif
constexpr int kOutputs = 4, kCacheLine = 64;

// Sums of more terms than this are taken in parts, since one long sum would drift.
constexpr int64_t kShortSum = 256;

// Work is counted in steps of the inner loop. Fewer than this take less time than waking a thread.
constexpr int64_t kStepsWorthAThread = 1 << 15;

template <typename T>
struct VectorOf {
  typedef T Aligned __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <typename T>
using Vector = typename VectorOf<T>::Aligned;

// Integers of T's width: what comparing two vectors gives.
template <typename T>
using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <typename T>
using Integers = Vector<Integer<T>>;

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

constexpr int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }

template <typename T>
MVJAX_INLINE Vector<T> Load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from);
}

template <typename T>
MVJAX_INLINE void Store(T* to, Vector<T> values) {
  *reinterpret_cast<typename VectorOf<T>::Unaligned*>(to) = values;
}

template <typename T>
MVJAX_INLINE Vector<T> Broadcast(T value) {
  return value - Vector<T>{};
}

// Zeros that start on a cache line.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t size) : size_(size), data_(new (kAlignment) T[size]()) {}
  int64_t size() const { return size_; }
  T* data() const { return data_.get(); }
  T& operator[](int64_t i) const { return data_[i]; }
  void Clear() { std::fill_n(data(), size_, T()); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(T* data) const { operator delete[](data, kAlignment); }
  };
  int64_t size_;
  std::unique_ptr<T[], Free> data_;
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls body(min(count, kMost)) with that count as a constant, so that loops over it unroll.
template <int kMost, typename Body>
MVJAX_INLINE void WithConstant(int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(Constant<kMost>());
}

// Walks through memory that is wanted next, so that reading it overlaps with arithmetic.
struct Prefetcher {
  uintptr_t address = 0, stride = 0;

  MVJAX_INLINE void Step() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

// sums[i] += Σ a[i · a_row + t · a_step] · (the vectors at b + t · b_step), over `terms` values of
// t.
template <typename T, int kHeight, int kWidth>
MVJAX_INLINE void MultiplyAdd(const T* a, int64_t a_row, int64_t a_step, const T* b, int64_t b_step,
                              int64_t terms, Prefetcher& ahead,
                              Vector<T> (&sums)[kHeight][kWidth]) {
  Prefetcher walk = ahead;
  for (; terms > 0; --terms, a += a_step, b += b_step) {
    walk.Step();
    MVJAX_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      MVJAX_UNROLL
      for (int v = 0; v < kWidth; ++v) sums[i][v] += a[i * a_row] * Load(b + v * kLanes<T>);
    }
  }
  ahead = walk;
}

constexpr long double kLog2 = 0.693147180559945309417232121458L;

// eˣ for x ≤ 0, as 2ⁿ·eʳ with |r| ≤ ½ log 2. What would be subnormal, or NaN, gives 0.
template <typename T>
MVJAX_INLINE Vector<T> Exp(Vector<T> x) {
  using Limits = std::numeric_limits<T>;
  constexpr int kFractionBits = Limits::digits - 1, kDegree = sizeof(T) == 4 ? 7 : 13;
  // log 2 in two parts, the first so short that its product with n is exact.
  constexpr T kHigh = 0.693145751953125, kLow = 1.42860682030941723212e-6;
  constexpr T kRounder = 3 * (Integer<T>{1} << (kFractionBits - 1));

  const Integers<T> in_range = x > T((Limits::min_exponent - 1) * kLog2);
  x = in_range ? x : 0;
  const Vector<T> n_in_last_bits = x * T(1 / kLog2) + kRounder, n = n_in_last_bits - kRounder;
  const Vector<T> r = x - n * kHigh - n * kLow;
  Vector<T> series = Broadcast<T>(1);
  MVJAX_UNROLL
  for (int term = kDegree; term > 0; --term) series = 1 + series * (r * (T{1} / term));
  const Integers<T> exponent = reinterpret_cast<Integers<T>>(n_in_last_bits) -
                               reinterpret_cast<Integers<T>>(Broadcast(kRounder)) +
                               (Limits::max_exponent - 1);
  return in_range ? series * reinterpret_cast<Vector<T>>(exponent << kFractionBits) : 0;
}

// log x for a normal x > 0, as n·log 2 + 2·atanh((m − 1) / (m + 1)) with x = 2ⁿ·m and √½ ≤ m < √2.
template <typename T>
MVJAX_INLINE Vector<T> Log(Vector<T> x) {
  constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  constexpr int kDegree = sizeof(T) == 4 ? 9 : 21;
  const Integers<T> bits = reinterpret_cast<Integers<T>>(x);
  const Integers<T> n =
      (bits - reinterpret_cast<Integers<T>>(Broadcast<T>(0.70710678118654752))) >> kFractionBits;
  const Vector<T> m = reinterpret_cast<Vector<T>>(bits - n * (Integer<T>{1} << kFractionBits));
  const Vector<T> r = (m - 1) / (m + 1);
  Vector<T> series = {};
  MVJAX_UNROLL
  for (int term = kDegree; term > 0; term -= 2) series = T{2} / term + series * (r * r);
  return __builtin_convertvector(n, Vector<T>) * T(kLog2) + r * series;
}

}  // namespace mvjax
