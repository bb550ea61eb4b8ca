// Reading rows of any numeric type as float or double.
#pragma once

#include "simd.h"

namespace mvjax {

enum class Type { kFloat, kDouble, kUint8, kInt32, kInt64 };

template <typename T>
constexpr Type kTypeOf = sizeof(T) == 4 ? Type::kFloat : Type::kDouble;

// An n × d matrix in row-major order.
struct Rows {
  const void* data;
  Type type;
  int64_t n, d;

  // Calls body with the data as a pointer of its own type.
  template <typename Body>
  auto Visit(Body body) const {
    if (type == Type::kFloat) return body(static_cast<const float*>(data));
    if (type == Type::kDouble) return body(static_cast<const double*>(data));
    if (type == Type::kUint8) return body(static_cast<const uint8_t*>(data));
    if (type == Type::kInt32) return body(static_cast<const int32_t*>(data));
    return body(static_cast<const int64_t*>(data));
  }

  int64_t row_bytes() const {
    return d * Visit([](auto* entry) { return int64_t{sizeof *entry}; });
  }

  // Reaches the end of `count` rows from `first` in about so many steps.
  Prefetcher Prefetch(int64_t first, int64_t count, int64_t steps) const {
    const int64_t stride = DivideUp(count * row_bytes(), std::max<int64_t>(steps, 1));
    return {reinterpret_cast<uintptr_t>(data) + static_cast<uintptr_t>(first * row_bytes()),
            static_cast<uintptr_t>(std::min<int64_t>(stride, kCacheLine))};
  }
};

// Finds rows as arrays of T after whose last entry a whole vector may still be read. Rows of type T
// are read where they lie, but for the last few. Those, and rows of other types, are copied.
template <typename T>
class RowReader {
 public:
  RowReader(Rows rows, int64_t most_at_once)
      : rows_(rows), converts_(rows.type != kTypeOf<T>),
        copied_(converts_ ? most_at_once
                          : std::min(rows.n, DivideUp(kLanes<T>, std::max<int64_t>(rows.d, 1)))),
        copies_(copied_ * rows.d + kLanes<T>), found_(most_at_once) {
    if (converts_) return;
    const T* last = static_cast<const T*>(rows.data) + (rows.n - copied_) * rows.d;
    std::copy_n(last, copied_ * rows.d, copies_.data());
  }

  // The rows numbered number_of(0) to number_of(count − 1), which last until the next call.
  template <typename NumberOf>
  MVJAX_INLINE const T* const* Find(int64_t count, NumberOf number_of) {
    const int64_t d = rows_.d, in_place = rows_.n - copied_;
    const T** found = found_.data();
    T* copies = copies_.data();
    if (converts_) {
      rows_.Visit([&](auto* data) {
        for (int64_t i = 0; i < count; ++i) {
          const auto* row = data + number_of(i) * d;
          found[i] = copies + i * d;
          for (int64_t j = 0; j < d; ++j) copies[i * d + j] = static_cast<T>(row[j]);
        }
      });
      return found;
    }
    const T* data = static_cast<const T*>(rows_.data);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = number_of(i);
      found[i] = row < in_place ? data + row * d : copies + (row - in_place) * d;
    }
    return found;
  }

 private:
  Rows rows_;
  bool converts_;
  int64_t copied_;
  Buffer<T> copies_;
  Buffer<const T*> found_;
};

}  // namespace mvjax
