// The job that scores rows, a tile at a time.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "outputs.h"
#include "products.h"

namespace mvjax {

// Scores single rows under a shared covariance, in double and by subtraction. Rows and means are
// whitened about an origin that is no larger than any mean, which costs no row a digit.
template <typename T>
class ExactScorer {
 public:
  explicit ExactScorer(Classes<T> classes)
      : classes_(classes), origin_(classes.d), transposed_(classes.is_diagonal ? 0 : classes.d) {
    const int64_t k = classes.k, d = classes.d;
    for (int64_t j = 0; j < d; ++j) {
      T least = classes.means[j], most = least;
      for (int64_t i = j; i < k * d; i += d) {
        least = std::min(least, classes.means[i]), most = std::max(most, classes.means[i]);
      }
      origin_[j] = std::min(std::max(T{0}, least), most);
      for (int64_t i = j; i < d && !classes.is_diagonal; ++i) {
        transposed_[j].push_back(classes.whiteners[i * d + j]);
      }
    }
    whitened_means_.resize(d * k);
    for (int64_t c = 0; c < k; ++c) {
      const std::vector<double> mean = Whitened(classes.means + c * d);
      for (int64_t j = 0; j < d; ++j) whitened_means_[j * k + c] = mean[j];
    }
  }

  // Writes the row's scores to its lane of a tile, less the best, since T holds small ones best.
  void Rescore(const T* row, Column<T>* tile, int lane) const {
    const int64_t k = classes_.k;
    const std::vector<double> z = Whitened(row);
    std::vector<double> scores(classes_.offsets, classes_.offsets + k);
    for (int64_t j = 0; j < classes_.d; ++j) {
      const double entry = z[j], *means = &whitened_means_[j * k];
      for (int64_t c = 0; c < k; ++c) scores[c] -= (entry - means[c]) * (entry - means[c]) / 2;
    }
    const double top = *std::max_element(scores.begin(), scores.end());
    for (int64_t c = 0; c < k; ++c) tile[c].entries()[lane] = static_cast<T>(scores[c] - top);
  }

 private:
  std::vector<double> Whitened(const T* row) const {
    std::vector<double> z(classes_.d);
    for (int64_t j = 0; j < classes_.d; ++j) {
      const double u = row[j] - origin_[j];
      if (classes_.is_diagonal) z[j] = u * classes_.whiteners[j];
      if (classes_.is_diagonal) continue;
      for (size_t i = 0; i < transposed_[j].size(); ++i) z[j + i] += transposed_[j][i] * u;
    }
    return z;
  }

  Classes<T> classes_;
  std::vector<double> origin_, whitened_means_;
  std::vector<std::vector<T>> transposed_;
};

// Classes with a covariance each; or planes; or both, if the classes share one. Their scores then
// differ from the planes' values by a term that is the same for all. Those values cancel digits
// where a class is far from the centre, so the best must lead each other by both their margins.
template <typename T>
struct Model {
  Classes<T> classes;
  Planes<T> planes;
  const T* margins;
  bool skip_missing;  // whether the planes take a NaN in a row as the centre's value
};

// No row's result depends on another's, so threads may claim rows as they become free.
template <typename T>
class ScoringJob {
 public:
  ScoringJob(Rows rows, Model<T> model, Results<T> results, int64_t threads)
      : rows_(rows), model_(model), results_(results), k_(model.planes.k), d_(rows.d) {
    auto is_positive = [](T margin) { return margin != 0; };
    has_margins_ = model.margins && std::any_of(model.margins, model.margins + k_, is_positive);
    steps_ = model.planes.slopes ? model.planes.steps() : model.classes.steps();
    claim_ = DivideUp(kStepsWorthAThread, steps_ + 2 * (d_ + k_)) * kTileRows<T>;
    shares_ = std::clamp<int64_t>(rows.n / claim_, 1, threads);
    claim_ *= std::clamp<int64_t>(rows.n / claim_ / shares_ / 32, 1, 16);
  }

  int64_t shares() const { return shares_; }
  void Finish() {}

  void Run(int64_t) {
    constexpr int64_t kRows = kTileRows<T>;
    Scratch scratch(model_.classes);
    RowReader<T> reader(rows_, kRows);
    Epilogue<T> epilogue(results_, k_);
    const Prefetcher from_start = rows_.Prefetch(0, kRows, steps_);
    const int64_t row_bytes = rows_.row_bytes(), lead = kRows + kPrefetchBytes / row_bytes;
    for (int64_t start; (start = next_.fetch_add(claim_)) < rows_.n;) {
      const int64_t end = std::min(start + claim_, rows_.n);
      for (int64_t first = start; first < end; first += kRows) {
        // If too few rows are left to fill the tile, the last is repeated.
        auto row_of = [=](int64_t i) { return std::min(first + i, end - 1); };
        Prefetcher ahead = from_start;
        ahead.address += static_cast<uintptr_t>((first + lead) * row_bytes);
        ScoreTile(reader.Find(kRows, row_of), ahead, scratch);
        epilogue.Write(scratch.scores.data(), first, std::min(kRows, end - first));
      }
    }
  }

 private:
  static constexpr int64_t kPrefetchBytes = 2048;

  struct Scratch {
    explicit Scratch(Classes<T> classes)
        : x(classes.d), u(classes.d), scores(classes.k), zeros(classes.d),
          means({classes.means, kTypeOf<T>, classes.means ? classes.k : 0, classes.d},
                kTileRows<T>) {}
    Buffer<Column<T>> x, u, scores;
    Buffer<T> zeros;
    RowReader<T> means;
  };

  void ScoreTile(const T* const* rows, Prefetcher ahead, Scratch& scratch) {
    Column<T>*x = scratch.x.data(), *u = scratch.u.data(), *scores = scratch.scores.data();
    if (!model_.planes.slopes) {
      LoadTile(rows, d_, [=](int64_t j, int v, Vector<T> entry) { x[j][v] = entry; });
      return Score(model_.classes, x, u, ahead, scores);
    }
    auto centre = [&, origin = model_.planes.centre](auto skip_missing) {
      LoadTile(rows, d_, [=](int64_t j, int v, Vector<T> entry) {
        u[j][v] = entry - origin[j];
        if (skip_missing) u[j][v] = entry == entry ? u[j][v] : 0;
      });
    };
    model_.skip_missing ? centre(std::true_type()) : centre(std::false_type());
    Project(model_.planes, u, ahead, scores);
    if (has_margins_) RescoreCloseCalls(rows, scores);
    if (model_.classes.means && !IsDecision(results_.output)) AddSharedTerm(rows, scratch);
  }

  void RescoreCloseCalls(const T* const* rows, Column<T>* scores) {
    const T* margins = model_.margins;
    for (int v = 0; v < kVectors; ++v) {
      Best<T> best = FindBest(scores, k_, v);
      for (int i = 0; i < kLanes<T>; ++i) best.score[i] -= margins[best.label[i]];
      Integers<T> beaten = {};
      for (int64_t c = 0; c < k_; ++c) beaten -= scores[c][v] + margins[c] < best.score;
      for (int i = 0, lane = v * kLanes<T>; i < kLanes<T>; ++i, ++lane) {
        if (beaten[i] < k_ - 1) exact().Rescore(rows[lane], scores, lane);
      }
    }
  }

  const ExactScorer<T>& exact() {
    std::lock_guard lock(mutex_);
    return exact_ ? *exact_ : exact_.emplace(model_.classes);
  }

  // Finds the shared term from each row's distance to its best class, where nothing cancels.
  void AddSharedTerm(const T* const* rows, Scratch& scratch) const {
    Column<Integer<T>> labels;
    Column<T> top, own, *u = scratch.u.data(), *scores = scratch.scores.data();
    for (int v = 0; v < kVectors; ++v) {
      const Best<T> best = FindBest(scores, k_, v);
      labels[v] = best.label, top[v] = best.score;
    }
    auto label_of = [&](int64_t lane) { return labels.entries()[lane]; };
    LoadTile(scratch.means.Find(kTileRows<T>, label_of), d_,
             [=](int64_t j, int v, Vector<T> mean) { u[j][v] = mean; });
    LoadTile(rows, d_, [=](int64_t j, int v, Vector<T> entry) { u[j][v] = entry - u[j][v]; });
    Classes<T> centred = model_.classes;
    centred.means = centred.offsets = scratch.zeros.data(), centred.k = 1;
    Score(centred, u, u, {}, &own);
    for (int i = 0; i < kTileRows<T>; ++i) own.entries()[i] += model_.classes.offsets[label_of(i)];
    for (int64_t c = 0; c < k_; ++c) {
      for (int v = 0; v < kVectors; ++v) scores[c][v] = scores[c][v] - top[v] + own[v];
    }
  }

  Rows rows_;
  Model<T> model_;
  Results<T> results_;
  int64_t k_, d_, steps_, claim_, shares_;
  bool has_margins_;
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::optional<ExactScorer<T>> exact_;
};

}  // namespace mvjax
