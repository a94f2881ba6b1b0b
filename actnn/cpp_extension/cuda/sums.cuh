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
// Rows of whole groups need neither `combine` nor the second barrier.
template <class Axis>
struct RowSum {
  static constexpr bool kByGroup = Axis::kKind == kGroupRuns;

  const Axis& rows;  // whose channels count the rows of the whole tensor
  float* cells;      // one for each group, or two for each octet and then one for each row
  float total = 0;
  typename Axis::Index first_row = 0;  // of the tile

  ACTNN_INLINE RowSum(const Axis& axis, float4* memory)
      : rows(axis), cells(reinterpret_cast<float*>(memory)) {}

  ACTNN_INLINE void add(int b, const Eight& x, const Eight& y) {
    float head = kByGroup ? total : 0.0f, tail = 0;
    ACTNN_EACH(i, 8) {
      if (rows.is_early(b, i))
        head = fmaf(x[i], y[i], head);
      else
        tail = fmaf(x[i], y[i], tail);
    }
    if (Axis::kKind == kQuadRuns && rows.cut(b) == 8) head += tail;
    total = head;
    const int octet = threadIdx.x / kLanes * (kGroup / 8) + b * kLanes + threadIdx.x % kLanes;
    if constexpr (!kByGroup) reinterpret_cast<float2*>(cells)[octet] = {head, tail};
  }

  ACTNN_INLINE void publish() {
    if constexpr (kByGroup) {
      total = sum_of_lanes<kLanes>(total);
      if (threadIdx.x % kLanes == 0) cells[threadIdx.x / kLanes] = total;
    }
  }

  template <class Tile>
  ACTNN_INLINE void combine(const Tile& at) {
    const int lane = threadIdx.x % kLanes, team = threadIdx.x / kLanes, width = int(rows.inner);
    if constexpr (kByGroup) {
      const float* row = cells + uint32_t(at.first - at.start - rows.within(0)) / kGroup;
      const int groups = uint32_t(width) / kGroup;
      float sum = lane < groups ? row[lane] : 0.0f;
      ACTNN_ROLLED
      for (int nth = lane + kLanes; nth < groups; nth += kLanes) sum += row[nth];
      total = sum_of_lanes<kLanes>(sum);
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
    x[0] = kByGroup ? total : totals()[uint32_t(rows.channel[b] - first_row)];
    x[1] = Axis::kSplits ? totals()[uint32_t(rows.late(b) - first_row)] : x[0];
  }

  ACTNN_INLINE float* totals() const { return cells + 8 * blockDim.x; }
};

}  // namespace
