// Pooling positions, for every native back end. The unit of work is a lane of a group.
#pragma once

#include "arithmetic.h"

namespace {

// The first window position whose offset is not below `offset`; the last if there is none.
ACTNN_INLINE uint32_t position_of(const PositionsJob& windows, int64_t offset) {
  int first = 0;
  for (int left = windows.size; left > 1; left -= left / 2)
    first += windows.offsets[first + left / 2 - 1] < offset ? left / 2 : 0;
  return uint32_t(first);
}

// Two indices, which are 16 bytes. `first` is even; beyond `count`, the last one repeats.
struct alignas(16) IndexPair {
  int64_t each[2];
};

ACTNN_INLINE IndexPair load_pair(const int64_t* indices, int64_t first, int64_t count) {
  if (first + 2 <= count && is_aligned(indices, 16))
    return *reinterpret_cast<const IndexPair*>(indices + first);
  return {{indices[first], indices[least(first + 1, count - 1)]}};
}

ACTNN_INLINE void store_pair(int64_t* indices, int64_t first, int64_t count, IndexPair pair) {
  if (first + 2 <= count && is_aligned(indices, 16)) {
    *reinterpret_cast<IndexPair*>(indices + first) = pair;
  } else {
    indices[first] = pair.each[0];
    if (first + 1 < count) indices[first + 1] = pair.each[1];
  }
}

ACTNN_INLINE void pack_positions_of(const PositionsJob& windows, int64_t group, int lane) {
  int64_t first = group * kGroup + lane * 8;
  uint32_t quads[8];
  ACTNN_UNROLL
  for (int block = 0; block < 4; ++block, first += kBlock) {
    Cursor at(first, windows.inner, windows.places);
    uint64_t eight = 0;
    for (int i = 0; i < 8 && first + i < windows.count; i += 2) {
      const IndexPair pair = load_pair(windows.indices, first + i, windows.count);
      ACTNN_UNROLL
      for (int k = 0; k < 2; ++k, at.next(windows.inner, windows.places)) {
        const uint64_t position = position_of(windows, pair.each[k] - windows.origins[at.channel]);
        eight |= first + i + k < windows.count ? position << 8 * (i + k) : 0;
      }
    }
    quads[2 * block] = uint32_t(eight);
    quads[2 * block + 1] = uint32_t(eight >> 32);
  }
  store_lane(quads, windows.codes + group * windows.bits * kLanes + lane, windows.bits);
}

ACTNN_INLINE void unpack_positions_of(const PositionsJob& windows, int64_t group, int lane) {
  int64_t first = group * kGroup + lane * 8;
  uint32_t quads[8];
  load_lane(windows.codes + group * windows.bits * kLanes + lane, windows.bits, quads);
  ACTNN_UNROLL
  for (int block = 0; block < 4; ++block, first += kBlock) {
    Cursor at(first, windows.inner, windows.places);
    const uint64_t eight = quads[2 * block] | uint64_t(quads[2 * block + 1]) << 32;
    for (int i = 0; i < 8 && first + i < windows.count; i += 2) {
      IndexPair pair;
      ACTNN_UNROLL
      for (int k = 0; k < 2; ++k, at.next(windows.inner, windows.places)) {
        const int64_t position = least((eight >> 8 * (i + k)) & 0xFF, windows.size - 1);
        pair.each[k] = windows.origins[at.channel] + windows.offsets[position];
      }
      store_pair(windows.indices, first + i, windows.count, pair);
    }
  }
}

}  // namespace
