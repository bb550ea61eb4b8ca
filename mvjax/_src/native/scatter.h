// Adding rows to the running moments of a class, a short run of them at a time.
//
// A run is centred on its own mean, so no digit is lost wherever the rows lie. Its products are
// summed in T, and then merged into totals in double by Chan's update.
#pragma once

#include <cmath>

#include "rows.h"

namespace mvjax {

// The layout of a scatter of `columns` columns: its diagonal, or its lower triangle, padded.
template <typename T>
struct ScatterShape {
  int64_t columns;
  bool is_diagonal;

  int64_t width() const { return RoundUp(columns, std::max(kLanes<T>, kOutputs)); }
  int64_t size() const { return (is_diagonal ? 1 : RoundUp(columns, kOutputs)) * width(); }
  int64_t index(int64_t i, int64_t j) const { return std::max(i, j) * width() + std::min(i, j); }

  // The most rows in a run: what fits in the first cache, but enough to be worth adding to the
  // totals, and so few that equal terms do not drift.
  int64_t run_rows() const {
    return std::clamp<int64_t>(24576 / sizeof(T) / width(), is_diagonal ? 16 : 96, 128);
  }

  // About how many times each row steps a Prefetcher.
  int64_t steps() const {
    const int64_t vectors = width() / kLanes<T>;
    if (is_diagonal) return 2 * vectors;
    return vectors + DivideUp(columns, kOutputs) * (DivideUp(vectors, kVectors) + 1) / 2;
  }
};

// A class's totals so far. Its mean is origin + offset, in doubled precision.
struct Totals {
  double &count, &weight, *origin, *offset, *scatter;
};

// Rows whose products have yet to be added to a scatter.
template <typename T>
class Panel {
 public:
  explicit Panel(ScatterShape<T> shape)
      : shape_(shape),
        // An odd number of cache lines, so that a column is spread over all the cache's sets.
        stride_((DivideUp(shape.width() + kLanes<T>, kLine) | 1) * kLine),
        rows_((shape.run_rows() + 1) * stride_) {}

  int64_t stride() const { return stride_; }

  // Room for `count` more rows of `scatter`.
  MVJAX_INLINE T* Append(int64_t count, double* scatter) {
    if (scatter != scatter_ || filled_ + count > shape_.run_rows() + 1) Flush();
    scatter_ = scatter;
    return &rows_[std::exchange(filled_, filled_ + count) * stride_];
  }

  void Flush() {
    const int64_t band = shape_.is_diagonal ? 4 * kLanes<T> : kBand;
    for (int64_t j = 0; j < shape_.columns && filled_; j += band) {
      shape_.is_diagonal ? AddSquares(j) : AddProducts(j);
    }
    filled_ = 0;
  }

  Prefetcher ahead;

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(T), kBand = 4 * kVectors * kLanes<T>;

  template <int kWidth>
  MVJAX_INLINE static void AddTo(double* __restrict totals, const Vector<T> (&sums)[kWidth]) {
    T entries[kWidth * kLanes<T>];
    for (int v = 0; v < kWidth; ++v) Store(entries + v * kLanes<T>, sums[v]);
#pragma GCC unroll 1  // left as a loop, it is vectorised
    for (int j = 0; j < kWidth * kLanes<T>; ++j) totals[j] += entries[j];
  }

  // The squares of a few vectors of columns from `first`.
  void AddSquares(int64_t first) {
    WithConstant<4>(DivideUp(shape_.columns - first, kLanes<T>), [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      Prefetcher walk = ahead;
      Vector<T> sums[kWidth] = {};
      for (int64_t row = 0; row < filled_; ++row) {
        for (int v = 0; v < kWidth; ++v) {
          walk.Step();
          const Vector<T> u = Load(&rows_[row * stride_ + first + v * kLanes<T>]);
          sums[v] += u * u;
        }
      }
      AddTo(scatter_ + first, sums);
      ahead = walk;
    });
  }

  // The part of the lower triangle that lies in the band of columns from `first`.
  void AddProducts(int64_t first) {
    const int64_t width = shape_.width();
    for (int64_t i = first; i < shape_.columns; i += kOutputs) {
      int64_t left = DivideUp(std::min(i + kOutputs - first, kBand), kLanes<T>);
      for (int64_t j = first; left > 0;) {
        // A last block of one vector would wait on its own sums, so the last two share evenly.
        const int64_t vectors = left == kVectors + 1 ? left / 2 : std::min<int64_t>(left, kVectors);
        WithConstant<kVectors>(vectors, [&](auto count) MVJAX_INLINE_LAMBDA {
          constexpr int kWidth = decltype(count)::value;
          Vector<T> sums[kOutputs][kWidth] = {};
          MultiplyAdd(&rows_[i], 1, stride_, &rows_[j], stride_, filled_, ahead, sums);
          double* corner = scatter_ + i * width + j;
          MVJAX_UNROLL
          for (int a = 0; a < kOutputs; ++a) AddTo(corner + a * width, sums[a]);
        });
        j += vectors * kLanes<T>, left -= vectors;
      }
    }
  }

  ScatterShape<T> shape_;
  int64_t stride_, filled_ = 0;
  Buffer<T> rows_;
  double* scatter_ = nullptr;
};

// Adds rows to totals. Its columns are the features, followed by any targets.
template <typename T>
class Accumulator {
 public:
  Accumulator(Rows features, Rows targets, ScatterShape<T> shape)
      : panel(shape), shape_(shape), d_(features.d), features_(features, shape.run_rows()),
        targets_(targets, shape.run_rows()), numbers_(shape.run_rows()), weights_(shape.run_rows()),
        roots_(shape.run_rows()), pivot_(shape.width() + kLanes<T>),
        shift_(shape.width() + kLanes<T>) {}

  // Adds the rows numbered number_of(0) to number_of(count − 1). weight_of takes a row's number,
  // and is null if every weight is 1. Rows of no weight are not read.
  template <typename NumberOf, typename WeightOf>
  void Add(int64_t count, NumberOf number_of, WeightOf weight_of, Totals totals) {
    const int64_t most = shape_.run_rows();
    const int64_t each = count <= most ? most : DivideUp(count, DivideUp(count, most));
    for (int64_t start = 0; start < count; start += each) {
      const int64_t end = std::min(start + each, count);
      if constexpr (std::is_null_pointer_v<WeightOf>) {
        auto row_of = [=](int64_t i) { return number_of(start + i); };
        AddRun<false>({end - start, 0, static_cast<double>(end - start)}, row_of, totals);
      } else {
        Run run;
        T greatest = 0;
        for (int64_t i = start; i < end; ++i) {
          const T weight = weight_of(numbers_[run.size] = number_of(i));
          if (weight > greatest) greatest = weight, run.heaviest = run.size;
          weights_[run.size] = weight;
          run.weight += weight, run.size += weight != 0;
        }
        if (run.size) AddRun<true>(run, [&](int64_t i) { return numbers_[i]; }, totals);
      }
    }
  }

  // Chan's update, for more rows whose mean is origin + offset and whose own scatter is already in.
  template <typename Entry>
  void Merge(double count, double weight, const Entry* origin, const Entry* offset, Totals totals) {
    const double before = totals.weight, total = before + weight;
    const double root = std::sqrt(before * (weight / total));
    // Stepping from the heavier side keeps the step short.
    const bool is_heavier = weight > before || before == 0;
    const double share = is_heavier ? -before / total : weight / total;
    T* __restrict between = panel.Append(1, totals.scatter);
    double* __restrict own_origin = totals.origin, * __restrict own_offset = totals.offset;
    for (int64_t j = 0, columns = shape_.columns; j < columns; ++j) {
      const double step = (origin[j] - own_origin[j]) + (offset[j] - own_offset[j]);
      between[j] = static_cast<T>(root * step);
      const double high = is_heavier ? origin[j] : own_origin[j];
      const double low = (is_heavier ? offset[j] : own_offset[j]) + share * step;
      own_origin[j] = high + low, own_offset[j] = (high - (high + low)) + low;
    }
    totals.count += count, totals.weight = total;
  }

  Panel<T> panel;

 private:
  struct Run {
    int64_t size = 0, heaviest = 0;
    double weight = 0;
  };

  template <bool kWeighted, typename RowOf>
  void AddRun(Run run, RowOf row_of, Totals totals) {
    if constexpr (kWeighted) {
      T* __restrict weights = weights_.data(), * __restrict roots = roots_.data();
      const T total = static_cast<T>(run.weight);
      for (int64_t i = 0; i < run.size; ++i) roots[i] = std::sqrt(weights[i]), weights[i] /= total;
    }
    T* out = panel.Append(run.size, totals.scatter);
    Centre<kWeighted>(run, features_.Find(run.size, row_of), 0, d_, out);
    if (d_ < shape_.columns) {
      Centre<kWeighted>(run, targets_.Find(run.size, row_of), d_, shape_.columns - d_, out);
    }
    Merge(static_cast<double>(run.size), run.weight, pivot_.data(), shift_.data(), totals);
  }

  // Writes √weight · (row − mean) to the d columns of `out` from `first`. The mean is found as the
  // heaviest row plus a shift, so that of a constant column is exact.
  template <bool kWeighted>
  void Centre(Run run, const T* const* rows, int64_t first, int64_t d, T* out) {
    const int64_t stride = panel.stride();
    const T *shares = weights_.data(), *roots = roots_.data();
    Prefetcher walk = panel.ahead;
    for (int64_t j = 0; j < d; j += 4 * kLanes<T>) {
      WithConstant<4>(DivideUp(d - j, kLanes<T>), [&](auto width) MVJAX_INLINE_LAMBDA {
        constexpr int kWidth = decltype(width)::value;
        Vector<T> pivot[kWidth], shift[kWidth] = {};
        for (int v = 0; v < kWidth; ++v) pivot[v] = Load(rows[run.heaviest] + j + v * kLanes<T>);
        for (int64_t i = 0; i < run.size; ++i) {
          const T* row = rows[i] + j;
          MVJAX_UNROLL
          for (int v = 0; v < kWidth; ++v) {
            walk.Step();
            shift[v] += (Load(row + v * kLanes<T>) - pivot[v]) * (kWeighted ? shares[i] : 1);
          }
        }
        for (int v = 0; v < kWidth; ++v) {
          if (!kWeighted) shift[v] /= static_cast<T>(run.size);
          Store(&pivot_[first + j + v * kLanes<T>], pivot[v]);
          Store(&shift_[first + j + v * kLanes<T>], shift[v]);
        }
        for (int64_t i = 0; i < run.size; ++i) {
          const T *row = rows[i] + j, root = kWeighted ? roots[i] : 1;
          MVJAX_UNROLL
          for (int v = 0; v < kWidth; ++v) {
            const Vector<T> u = Load(row + v * kLanes<T>) - pivot[v] - shift[v];
            Store(out + i * stride + first + j + v * kLanes<T>, u * root);
          }
        }
      });
    }
    panel.ahead = walk;
  }

  ScatterShape<T> shape_;
  int64_t d_;
  RowReader<T> features_, targets_;
  Buffer<int64_t> numbers_;
  Buffer<T> weights_, roots_, pivot_, shift_;
};

}  // namespace mvjax
