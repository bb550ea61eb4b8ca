// A tile holds a few rows column by column, so that each row has a vector lane to itself.
#pragma once

#include "rows.h"

namespace mvjax {

template <typename T>
constexpr int kTileRows = kVectors * kLanes<T>;

// One entry of each row of a tile.
template <typename T>
struct Column {
  Vector<T> vectors[kVectors];

  Vector<T>& operator[](int v) { return vectors[v]; }
  const Vector<T>& operator[](int v) const { return vectors[v]; }
  T* entries() { return reinterpret_cast<T*>(vectors); }
  const T* entries() const { return reinterpret_cast<const T*>(vectors); }
};

// Transposition works in pieces of 16 bytes, within which every instruction set shuffles quickly.
template <typename T>
constexpr int kPiece = 16 / sizeof(T);

// The vector whose piece p is at rows[p · kPiece] + j.
template <typename T>
MVJAX_INLINE Vector<T> LoadPieces(const T* const* rows, int64_t j) {
#ifdef __AVX2__
  auto piece = [&](int p) { return reinterpret_cast<const float*>(rows[p * kPiece<T>] + j); };
  const __m256 low = _mm256_loadu2_m128(piece(1), piece(0));
#ifdef __AVX512F__
  const __m256 high = _mm256_loadu2_m128(piece(3), piece(2));
  return reinterpret_cast<Vector<T>>(_mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1));
#else
  return reinterpret_cast<Vector<T>>(low);
#endif
#else
  return Load(rows[0] + j);
#endif
}

// In each piece, the entries of one half of a and of b, alternately.
template <typename T, int kHalf, int... kLane>
MVJAX_INLINE Vector<T> Interleave(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
  constexpr auto source = [](int lane) {
    const int place = lane % kPiece<T>;
    return lane - place + (place + kHalf * kPiece<T>) / 2 + place % 2 * kLanes<T>;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(kLane)...);
#else
  return __builtin_shuffle(a, b, Integers<T>{source(kLane)...});
#endif
}

// Transposes the square that these vectors make in each of their pieces.
template <typename T>
MVJAX_INLINE void TransposePieces(Vector<T> (&square)[kPiece<T>]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
  constexpr int kHalf = kPiece<T> / 2;
  MVJAX_UNROLL
  for (int round = 0; round < kHalf; ++round) {
    Vector<T> next[kPiece<T>];
    MVJAX_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = Interleave<T, 0>(square[i], square[i + kHalf], lanes);
      next[2 * i + 1] = Interleave<T, 1>(square[i], square[i + kHalf], lanes);
    }
    MVJAX_UNROLL
    for (int i = 0; i < kPiece<T>; ++i) square[i] = next[i];
  }
}

// Calls use(j, v, x) with vector v of each of the d columns j of a tile's rows.
template <typename T, typename Use>
MVJAX_INLINE void LoadTile(const T* const* rows, int64_t d, Use use) {
  for (int v = 0; v < kVectors; ++v) {
    const T* own[kLanes<T>];
    std::copy_n(rows + v * kLanes<T>, kLanes<T>, own);
    for (int64_t j = 0; j < d; j += kPiece<T>) {
      Vector<T> square[kPiece<T>];
      MVJAX_UNROLL
      for (int i = 0; i < kPiece<T>; ++i) square[i] = LoadPieces(own + i, j);
      TransposePieces<T>(square);
      MVJAX_UNROLL
      for (int i = 0; i < kPiece<T>; ++i) {
        if (j + i < d) use(j + i, v, square[i]);
      }
    }
  }
}

// Writes the first `count` rows of a tile of d columns, in row-major order.
template <typename T, typename Entry>
MVJAX_INLINE void StoreTile(const Column<T>* tile, int64_t count, int64_t d, Entry* rows) {
  int64_t stored = 0;
  if constexpr (std::is_floating_point_v<T>) {
    stored = count == kTileRows<T> ? d - d % kPiece<T> : 0;
    for (int v = 0; v < kVectors; ++v) {
      for (int64_t j = 0; j < stored; j += kPiece<T>) {
        Vector<T> square[kPiece<T>];
        MVJAX_UNROLL
        for (int i = 0; i < kPiece<T>; ++i) square[i] = tile[j + i][v];
        TransposePieces<T>(square);
        MVJAX_UNROLL
        for (int row = 0; row < kLanes<T>; ++row) {
          const char* piece = reinterpret_cast<char*>(&square[row % kPiece<T>]);
          std::memcpy(rows + (v * kLanes<T> + row) * d + j, piece + row / kPiece<T> * 16, 16);
        }
      }
    }
  }
  for (int64_t j = stored; j < d; ++j) {
    for (int64_t i = 0; i < count; ++i) rows[i * d + j] = static_cast<Entry>(tile[j].entries()[i]);
  }
}

}  // namespace mvjax
