// From a tile of scores to what the caller asked for. ops/runtime/outputs.py defines each output.
#pragma once

#include "tiles.h"

namespace mvjax {

// clang-format off
enum class Output { kValues, kSquaredNorms, kScores, kDistances, kNearest, kLogTotal,
                    kLabels, kLogProba, kProba, kTop };
// clang-format on

// Whether a term that all classes share leaves the output as it is.
constexpr bool IsDecision(Output output) { return output >= Output::kLabels; }

// Where the results go: n rows of `width` values, and n rows of `ranks` labels. Either may be 0.
template <typename T>
struct Results {
  Output output;
  T* values;
  int32_t* labels;
  int64_t width, ranks;
};

template <typename T>
struct Best {
  Integers<T> label;
  Vector<T> score;
};

// For vector v of a tile's rows, the first best of the classes that are eligible. Its score is
// NaN if any is.
template <typename T, typename Eligible>
MVJAX_INLINE Best<T> FindBest(const Column<T>* scores, int64_t k, int v, Eligible eligible) {
  Best<T> best{{}, Broadcast(-kInfinity<T>)};
  Integers<T> label = best.label + static_cast<Integer<T>>(k), has_nan = {};
  for (int64_t c = k - 1; c >= 0; --c) {
    label -= 1;
    const Vector<T> score = eligible(label, scores[c][v]) ? scores[c][v] : kNaN<T>;
    has_nan |= scores[c][v] != scores[c][v];
    best.label = score >= best.score ? label : best.label;
    best.score = score > best.score ? score : best.score;
  }
  return {best.label, has_nan ? kNaN<T> : best.score};
}

template <typename T>
MVJAX_INLINE Best<T> FindBest(const Column<T>* scores, int64_t k, int v) {
  return FindBest(scores, k, v, [](Integers<T>, Vector<T>) { return ~Integers<T>{}; });
}

// Turns tiles of k scores into results, in place where it can.
template <typename T>
class Epilogue {
 public:
  Epilogue(Results<T> results, int64_t k)
      : results_(results), k_(k), ranked_(results.ranks + 1), labels_(results.ranks + 1) {}

  void Write(Column<T>* scores, int64_t first, int64_t count) {
    const auto [output, values, labels, width, ranks] = results_;
    for (int v = 0; v < kVectors && output != Output::kValues; ++v) Reduce(scores, v);
    StoreTile(ranks ? ranked_.data() : scores, count, width, values + first * width);
    StoreTile(labels_.data(), count, ranks, labels + first * ranks);
  }

 private:
  MVJAX_INLINE void Reduce(Column<T>* scores, int v) {
    const Output output = results_.output;
    const int64_t k = k_;
    auto map = [&](auto function) {
      for (int64_t c = 0; c < k; ++c) scores[c][v] = function(scores[c][v]);
    };
    auto sum = [&](auto term) {
      Vector<T> total = {};
      for (int64_t start = 0; start < k; start += kShortSum) {
        Vector<T> part = {};
        for (int64_t c = start; c < std::min(start + kShortSum, k); ++c) part += term(scores[c][v]);
        total += part;
      }
      return total;
    };
    if (output == Output::kSquaredNorms) {
      scores[0][v] = sum([](Vector<T> value) { return value * value; });
      return;
    }

    // A row with no finite best score gives NaN throughout, and the label −1.
    Best<T> best = FindBest(scores, k, v);
    const Vector<T> zero_or_nan = best.score - best.score, top = best.score + zero_or_nan;
    const Integers<T> is_scored = zero_or_nan == 0;
    if (output == Output::kLabels || output == Output::kNearest) {
      labels_[0][v] = is_scored ? best.label : -1;
      ranked_[0][v] = zero_or_nan - 2 * top;
    } else if (output == Output::kScores) {
      map([&](Vector<T> score) { return score + zero_or_nan; });
    } else if (output == Output::kDistances) {
      map([&](Vector<T> score) { return zero_or_nan - 2 * score; });
    } else if (output == Output::kProba) {
      map([&](Vector<T> score) { return Exp<T>(score - top); });
      const Vector<T> total = sum([](Vector<T> odds) { return odds; });
      map([&](Vector<T> odds) { return odds / total; });
    } else {
      const Vector<T> excess = Log<T>(sum([&](Vector<T> score) { return Exp<T>(score - top); }));
      if (output == Output::kLogTotal) scores[0][v] = top + excess;
      if (output == Output::kLogProba) map([&](Vector<T> score) { return score - top - excess; });
      for (int64_t rank = 0; rank < results_.ranks; ++rank) {
        auto ranks_lower = [best](Integers<T> label, Vector<T> score) {
          return (score < best.score) | ((score == best.score) & (label > best.label));
        };
        if (rank > 0) best = FindBest(scores, k, v, ranks_lower);
        labels_[rank][v] = is_scored & (best.score > -kInfinity<T>) ? best.label : -1;
        ranked_[rank][v] = best.score - top - excess;
      }
    }
  }

  Results<T> results_;
  int64_t k_;
  Buffer<Column<T>> ranked_;
  Buffer<Column<Integer<T>>> labels_;
};

}  // namespace mvjax
