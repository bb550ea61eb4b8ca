// The job that finds the count, weight, mean and scatter of each class.
#pragma once

#include <numeric>
#include <optional>
#include <vector>

#include "scatter.h"

namespace mvjax {

// Row i is in class labels[i], or counts in every class c with the share memberships[i, c]. With
// neither there is one class. Without weights, every row weighs 1.
template <typename T>
struct Batch {
  Rows features, targets;
  const int32_t* labels;
  const T *memberships, *weights;
};

// Where the results go. A mean comes with the error of its rounding. If the scatters are pooled,
// only their sum is kept.
template <typename T>
struct Moments {
  T *count, *weight, *mean, *mean_error, *scatter;
  int64_t k;
  bool is_diagonal, is_pooled;
};

// Totals for k classes, all zero at first.
struct Ledger {
  Ledger(int64_t k, int64_t columns, int64_t scatter_size, bool is_pooled)
      : columns(columns), scatter_step(is_pooled ? 0 : scatter_size), means(k * (2 + 2 * columns)),
        scatters((is_pooled ? 1 : k) * scatter_size) {}

  Totals operator[](int64_t c) const {
    double* own = &means[c * (2 + 2 * columns)];
    return {own[0], own[1], own + 2, own + 2 + columns, &scatters[c * scatter_step]};
  }

  int64_t columns, scatter_step;
  Buffer<double> means, scatters;
};

// A counting sort of some rows by label, which keeps those of the classes from `first` to `last`.
// Labels are clipped to the k classes; the caller reports strays.
class RowsByClass {
 public:
  static constexpr int kLookAhead = 32;
  static constexpr int64_t kMostRows = std::numeric_limits<int32_t>::max();

  RowsByClass(int64_t first, int64_t last, int64_t k) : first_(first), last_(last), k_(k) {}

  void Sort(const int32_t* labels, int64_t n) {
    // The rows of other classes all go to one last bin, and overwrite each other there.
    const uint32_t first = first_, others = last_ - first_;
    auto for_each_row = [=, highest = static_cast<int32_t>(k_ - 1)](auto use) {
      for (int64_t start = 0; start < n; start += 64) {
        uint32_t bins[64], count = std::min<int64_t>(64, n - start);
        for (uint32_t i = 0; i < count; ++i) {
          bins[i] = std::min(std::clamp(labels[start + i], 0, highest) - first, others);
        }
        for (uint32_t i = 0; i < count; ++i) use(start + i, bins[i]);
      }
    };
    bounds_.assign(size_t{others} + 3, 0);
    uint32_t *sizes = bounds_.data() + 2, *next = bounds_.data() + 1;
    for_each_row([=](uint32_t, uint32_t bin) { ++sizes[bin]; });
    std::partial_sum(bounds_.begin(), bounds_.end(), bounds_.begin());
    order_.resize(size_t{next[others]} + kLookAhead);
    for_each_row([=, order = order_.data()](uint32_t row, uint32_t bin) {
      order[std::exchange(next[bin], next[bin] + (bin != others))] = row;
    });
  }

  // A class's rows are followed by at least kLookAhead more.
  const uint32_t* rows(int64_t c) const { return order_.data() + bounds_[c - first_]; }
  int64_t count(int64_t c) const { return rows(c + 1) - rows(c); }

 private:
  int64_t first_, last_, k_;
  std::vector<uint32_t> bounds_, order_;
};

// Each thread takes a share of the rows, and the last to finish merges their totals in order. If
// totals for every class on every thread would outgrow the cache, each takes a share of the classes
// instead. Shares depend on the shapes and the number of threads alone, so results repeat exactly.
template <typename T>
class MomentsJob {
 public:
  MomentsJob(Batch<T> batch, Moments<T> out, int64_t threads)
      : batch_(batch), out_(out), n_(batch.features.n),
        shape_{batch.features.d + batch.targets.d, out.is_diagonal},
        steps_a_row_(shape_.steps() * (batch.memberships ? out.k : 1)) {
    const int64_t each = 8 * (2 + 2 * shape_.columns + (out.is_pooled ? 0 : shape_.size()));
    const int64_t useful =
        std::clamp<int64_t>(n_ / DivideUp(kStepsWorthAThread, steps_a_row_), 1, threads);
    shares_classes_ = !out.is_pooled && out.k >= useful && out.k * each > kLedgerBytes &&
                      (n_ <= RowsByClass::kMostRows || !batch.labels);
    // All the threads' totals together take no more memory than the rows do.
    const int64_t most = n_ * shape_.columns * 4 / (out.k * each + 8 * shape_.size());
    ledgers_.resize(shares_classes_ ? useful : std::clamp<int64_t>(most, 1, useful));
  }

  int64_t shares() const { return static_cast<int64_t>(ledgers_.size()); }

  void Run(int64_t share) {
    const int64_t total = shares_classes_ ? out_.k : n_;
    const int64_t first = total * share / shares(), last = total * (share + 1) / shares();
    if (shares_classes_) return SumClasses(first, last);
    ledgers_[share] = SumRows(first, last);
  }

  void Finish() {
    if (shares_classes_) return;
    Accumulator<T> accumulator(batch_.features, batch_.targets, shape_);
    Ledger& ledger = *ledgers_[0];
    for (int64_t share = 1; share < shares(); ++share) {
      const Ledger& other = *ledgers_[share];
      for (int64_t c = 0; c < out_.k; ++c) {
        const auto [count, weight, origin, offset, scatter] = other[c];
        if (count) accumulator.Merge(count, weight, origin, offset, ledger[c]);
      }
      for (int64_t i = 0; i < other.scatters.size(); ++i) ledger.scatters[i] += other.scatters[i];
    }
    accumulator.panel.Flush();
    for (int64_t c = 0; c < out_.k; ++c) Write(c, ledger[c]);
  }

 private:
  static constexpr int64_t kLedgerBytes = 1 << 21;

  Ledger SumRows(int64_t first, int64_t last) const {
    Ledger ledger(out_.k, shape_.columns, shape_.size(), out_.is_pooled);
    Accumulator<T> accumulator(batch_.features, batch_.targets, shape_);
    RowsByClass sorted(0, out_.k, out_.k);
    // A chunk gives each class about one run, and is fetched while the one before is summed.
    const int64_t run = out_.is_pooled || out_.is_diagonal ? 32 : shape_.run_rows() * 7 / 8;
    const int64_t chunk =
        std::clamp<int64_t>(batch_.labels ? out_.k * run : 0, shape_.run_rows(), 1 << 24);
    for (int64_t start = first; start < last; start += chunk) {
      const int64_t count = std::min(chunk, last - start);
      accumulator.panel.ahead = batch_.features.Prefetch(start + count, 1, steps_a_row_);
      if (batch_.labels) sorted.Sort(batch_.labels + start, count);
      for (int64_t c = 0; c < out_.k; ++c)
        AddClass(c, start, count, sorted, accumulator, ledger[c]);
    }
    accumulator.panel.Flush();
    return ledger;
  }

  void SumClasses(int64_t first, int64_t last) const {
    Ledger ledger(1, shape_.columns, shape_.size(), false);
    Accumulator<T> accumulator(batch_.features, batch_.targets, shape_);
    RowsByClass sorted(first, last, out_.k);
    if (batch_.labels) sorted.Sort(batch_.labels, n_);
    for (int64_t c = first; c < last; ++c) {
      AddClass(c, 0, n_, sorted, accumulator, ledger[0]);
      accumulator.panel.Flush();
      Write(c, ledger[0]);
      ledger.means.Clear(), ledger.scatters.Clear();
    }
  }

  // Adds what class c has of the `count` rows from `start`.
  MVJAX_INLINE void AddClass(int64_t c, int64_t start, int64_t count, const RowsByClass& sorted,
                             Accumulator<T>& accumulator, Totals totals) const {
    const T *weights = batch_.weights, *memberships = batch_.memberships;
    auto add = [&](int64_t rows, auto number_of) {
      if (!weights) return accumulator.Add(rows, number_of, nullptr, totals);
      accumulator.Add(rows, number_of, [=](int64_t row) { return weights[row]; }, totals);
    };
    auto in_order = [=](int64_t i) { return start + i; };
    if (memberships) {
      auto weight_of = [=, k = out_.k](int64_t row) {
        const T weight = weights ? weights[row] : 1;
        return weight == 0 ? 0 : weight * memberships[row * k + c];
      };
      accumulator.Add(count, in_order, weight_of, totals);
    } else if (batch_.labels) {
      const char* data = static_cast<const char*>(batch_.features.data);
      const int64_t bytes = batch_.features.row_bytes();
      add(sorted.count(c), [=, rows = sorted.rows(c)](int64_t i) {
        __builtin_prefetch(data + (start + rows[i + RowsByClass::kLookAhead]) * bytes);
        return start + rows[i];
      });
    } else {
      add(count, in_order);
    }
  }

  void Write(int64_t c, Totals totals) const {
    const int64_t e = shape_.columns;
    out_.count[c] = static_cast<T>(totals.count), out_.weight[c] = static_cast<T>(totals.weight);
    for (int64_t j = 0; j < e; ++j) {
      const T mean = out_.mean[c * e + j] = static_cast<T>(totals.origin[j] + totals.offset[j]);
      out_.mean_error[c * e + j] = static_cast<T>((totals.origin[j] - mean) + totals.offset[j]);
    }
    if (out_.is_pooled && c > 0) return;
    if (out_.is_diagonal) return void(std::copy_n(totals.scatter, e, out_.scatter + c * e));
    T* scatter = out_.scatter + c * e * e;
    for (int64_t i = 0; i < e; ++i) {
      for (int64_t j = 0; j < e; ++j)
        scatter[i * e + j] = static_cast<T>(totals.scatter[shape_.index(i, j)]);
    }
  }

  Batch<T> batch_;
  Moments<T> out_;
  int64_t n_;
  ScatterShape<T> shape_;
  int64_t steps_a_row_;
  bool shares_classes_;
  std::vector<std::optional<Ledger>> ledgers_;
};

}  // namespace mvjax
