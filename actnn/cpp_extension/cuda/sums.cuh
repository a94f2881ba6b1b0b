// Sums over the rows of a tile, through shared memory and in a fixed order.
// A tile holds whole rows, and codec/programs/tiling.py counts the memory that these take.
#pragma once

#include "tiles.cuh"

#ifndef ACTNN_SHARED
#define ACTNN_SHARED(name) extern __shared__ float4 name[]
#endif
#define ACTNN_ROLLED _Pragma("unroll 1")  // for loops that seldom run more than a few times

namespace {

// The order is `add` for each block, `publish`, a barrier, `combine`, a barrier, and `load`.
// Rows of whole groups or half groups need no second barrier.
template <class Axis>
struct RowSum {
  // A team adds up each part of its group by shuffles, if no row ends within a part.
  static constexpr bool kByPart = Axis::kTogether > 1;
  static constexpr int kParts = 4 / Axis::kTogether, kPart = kGroup / kParts,
                       kPartLanes = kLanes / kParts;

  const Axis& rows;  // whose channels count the rows of the whole tensor
  float* cells;      // one for each part, or two for each octet and then one for each row
  float total[kParts] = {};
  typename Axis::Index first_row = 0;  // of the tile

  ACTNN_INLINE RowSum(const Axis& axis, float4* memory)
      : rows(axis), cells(reinterpret_cast<float*>(memory)) {}

  ACTNN_INLINE void add(int b, const Eight& x, const Eight& y) {
    float head = kByPart ? total[b / Axis::kTogether] : 0.0f, tail = 0;
    ACTNN_EACH(i, 8) {
      if (rows.is_early(b, i))
        head = fmaf(x[i], y[i], head);
      else
        tail = fmaf(x[i], y[i], tail);
    }
    if (Axis::kKind == kQuadRuns && rows.cut(b) == 8) head += tail;
    total[b / Axis::kTogether] = head;
    const int octet = threadIdx.x / kLanes * (kGroup / 8) + b * kLanes + threadIdx.x % kLanes;
    if constexpr (!kByPart) reinterpret_cast<float2*>(cells)[octet] = {head, tail};
  }

  ACTNN_INLINE void publish() {
    if constexpr (kByPart) {
      // With two parts, the first four lanes go on with the first, and the rest with the second.
      float sum = is_second() ? total[kParts - 1] : total[0];
      if constexpr (kParts == 2)
        sum += __shfl_xor_sync(kWholeWarp, is_second() ? total[0] : total[1], kPartLanes);
      sum = sum_of_lanes<kPartLanes>(sum);
      cells[threadIdx.x / kPartLanes] = sum;
    }
  }

  template <class Tile>
  ACTNN_INLINE void combine(const Tile& at) {
    const int lane = threadIdx.x % kLanes, team = threadIdx.x / kLanes, width = int(rows.inner);
    if constexpr (kByPart) {
      const auto start = (is_second() ? rows.channel[2] : rows.channel[0]) * rows.inner;
      const float* row = cells + uint32_t(start - at.start) / kPart;
      const int parts = uint32_t(width) / kPart, first = threadIdx.x % kPartLanes;
      float sum = first < parts ? row[first] : 0.0f;
      ACTNN_ROLLED
      for (int nth = first + kPartLanes; nth < parts; nth += kPartLanes) sum += row[nth];
      total[0] = sum = sum_of_lanes<kPartLanes>(sum);
      if constexpr (kParts == 2) {
        const float other = __shfl_xor_sync(kWholeWarp, sum, kPartLanes);
        total[0] = is_second() ? other : sum, total[1] = is_second() ? sum : other;
      }
    } else {
      typename Axis::Index none;
      first_row = divided(at.start, rows.by_inner, none);
      ACTNN_ROLLED
      for (int first = 0; first * width < int(at.size); first += blockDim.x / kLanes) {
        const int row = first + team, start = row * width,
                  end = start < int(at.size) ? start + width : 0;
        float sum = 0;
        ACTNN_ROLLED
        for (int octet = start / 8 + lane; octet * 8 < end; octet += kLanes)
          sum += cells[2 * octet + (octet * 8 < start)];
        sum = sum_of_lanes<kLanes>(sum);
        if (lane == 0 && end) totals()[row] = sum;
      }
    }
  }

  ACTNN_INLINE void load(int b, float (&x)[2]) const {
    x[0] = kByPart ? total[b / Axis::kTogether] : totals()[uint32_t(rows.channel[b] - first_row)];
    x[1] = Axis::kSplits ? totals()[uint32_t(rows.late(b) - first_row)] : x[0];
  }

  ACTNN_INLINE bool is_second() const { return threadIdx.x % kLanes >= kPartLanes; }
  ACTNN_INLINE float* totals() const { return cells + 8 * blockDim.x; }
};

}  // namespace
