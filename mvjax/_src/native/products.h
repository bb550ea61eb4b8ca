// The arithmetic of scoring, on one tile: a triangular, a diagonal and a dense product.
#pragma once

#include "tiles.h"

namespace mvjax {

// Class c scores a row x as offsets[c] − ½‖W(x − means[c])‖². W is whiteners[c], or the only one:
// a lower triangle stored as a square, or a diagonal stored as a vector.
template <typename T>
struct Classes {
  const T *means, *whiteners, *offsets;
  int64_t k, d;
  bool is_diagonal, is_shared;

  const T* whitener(int64_t c) const {
    return whiteners + (is_shared ? 0 : is_diagonal ? d : d * d) * c;
  }

  // How many times scoring one tile steps its Prefetcher.
  int64_t steps() const {
    return is_diagonal ? DivideUp(k, 2) * d : k * DivideUp(d, kOutputs) * (d + kOutputs) / 2;
  }
};

// ‖W(x − mean)‖² for a lower triangle W, whose zeros are skipped. u is scratch, and may be x.
template <typename T>
MVJAX_INLINE Column<T> SquaredDistance(const T* whitener, int64_t d, const Column<T>* x,
                                       const T* mean, Column<T>* u, Prefetcher& ahead) {
  Column<T> squares = {};
  auto add_block = [&](int64_t i, auto height) MVJAX_INLINE_LAMBDA {
    constexpr int kHeight = decltype(height)::value;
    MVJAX_UNROLL
    for (int a = 0; a < kHeight; ++a) {
      const T centre = mean[i + a];
      for (int v = 0; v < kVectors; ++v) u[i + a][v] = x[i + a][v] - centre;
    }
    Vector<T> z[kHeight][kVectors] = {};
    MultiplyAdd(whitener + i * d, d, 1, u->entries(), kTileRows<T>, i + kHeight, ahead, z);
    MVJAX_UNROLL
    for (int a = 0; a < kHeight; ++a) {
      for (int v = 0; v < kVectors; ++v) squares[v] += z[a][v] * z[a][v];
    }
  };
  const int64_t odd = d % kOutputs;  // taken first, where the rows of W are shortest
  if (odd) WithConstant<kOutputs - 1>(odd, [&](auto height) { add_block(0, height); });
  for (int64_t i = odd; i < d; i += kOutputs) add_block(i, Constant<kOutputs>());
  return squares;
}

template <typename T>
void ScoreDiagonal(Classes<T> classes, const Column<T>* x, Prefetcher ahead, Column<T>* scores) {
  const int64_t d = classes.d;
  for (int64_t c = 0; c < classes.k; c += 2) {  // two at a time, to hide the latency of each sum
    WithConstant<2>(classes.k - c, [&](auto count) MVJAX_INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      Column<T> totals[kCount] = {};
      for (int64_t start = 0; start < d; start += kShortSum) {
        Vector<T> squares[kCount][kVectors] = {};
        for (int64_t j = start; j < std::min(start + kShortSum, d); ++j) {
          ahead.Step();
          MVJAX_UNROLL
          for (int a = 0; a < kCount; ++a) {
            const T mean = classes.means[(c + a) * d + j], scale = classes.whitener(c + a)[j];
            MVJAX_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              const Vector<T> z = (x[j][v] - mean) * scale;
              squares[a][v] += z * z;
            }
          }
        }
        for (int a = 0; a < kCount; ++a) {
          for (int v = 0; v < kVectors; ++v) totals[a][v] += squares[a][v];
        }
      }
      for (int a = 0; a < kCount; ++a) {
        const T offset = classes.offsets[c + a];
        for (int v = 0; v < kVectors; ++v) scores[c + a][v] = offset - totals[a][v] / 2;
      }
    });
  }
}

// Each mean is subtracted first, which keeps every digit wherever the means lie. u is scratch.
template <typename T>
void Score(Classes<T> classes, const Column<T>* x, Column<T>* u, Prefetcher ahead,
           Column<T>* scores) {
  if (classes.is_diagonal) return ScoreDiagonal(classes, x, ahead, scores);
  for (int64_t c = 0, d = classes.d; c < classes.k; ++c) {
    Column<T> squares = SquaredDistance(classes.whitener(c), d, x, classes.means + c * d, u, ahead);
    for (int v = 0; v < kVectors; ++v) scores[c][v] = classes.offsets[c] - squares[v] / 2;
  }
}

// The map slopes · (x − centre) + offsets, from d columns to k.
template <typename T>
struct Planes {
  const T *centre, *slopes, *offsets;
  int64_t k, d;

  int64_t steps() const { return DivideUp(k, kOutputs) * d; }
};

// The map of a centred tile u, a strip of columns at a time so that the strip stays in cache.
template <typename T>
void Project(Planes<T> planes, const Column<T>* u, Prefetcher ahead, Column<T>* values) {
  const int64_t k = planes.k, d = planes.d;
  for (int64_t j = 0; j < d; j += kShortSum) {
    for (int64_t c = 0; c < k; c += kOutputs) {
      WithConstant<kOutputs>(k - c, [&](auto height) MVJAX_INLINE_LAMBDA {
        constexpr int kHeight = decltype(height)::value;
        Vector<T> sums[kHeight][kVectors] = {};
        MultiplyAdd(planes.slopes + c * d + j, d, 1, u[j].entries(), kTileRows<T>,
                    std::min(kShortSum, d - j), ahead, sums);
        MVJAX_UNROLL
        for (int a = 0; a < kHeight; ++a) {
          const Vector<T> offset = Broadcast(planes.offsets[c + a]);
          for (int v = 0; v < kVectors; ++v) {
            values[c + a][v] = sums[a][v] + (j ? values[c + a][v] : offset);
          }
        }
      });
    }
  }
}

}  // namespace mvjax
