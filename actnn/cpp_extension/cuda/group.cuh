// What packing and unpacking both do to a group. Eight lanes hold it, as 4 blocks of 8 elements
// each, so a warp works on four groups and a lane's codes fill whole words at every width.
#pragma once

#include "elements.cuh"
#include "launch.cuh"

namespace {

typedef float Share[4][8];

#define ACTNN_EACH(block, i) \
  ACTNN_UNROLL               \
  for (int block = 0; block < 4; ++block) ACTNN_UNROLL for (int i = 0; i < 8; ++i)

// Calls body(group, lane, stores). Every lane of a warp must reach every shuffle, so lanes beyond
// the last group run it too, on that group, and are told to store nothing.
template <class Body>
ACTNN_DEVICE void for_each_group(int64_t groups, Body body) {
  const int in_warp = threadIdx.x % kWarp;
  for (int64_t at = thread_index(); at - in_warp < groups * kLanes; at += thread_count()) {
    const int64_t group = int64_t(uint64_t(at) / kLanes);
    body(least(group, groups - 1), in_warp % kLanes, group < groups);
  }
}

ACTNN_DEVICE uint32_t high_product(uint32_t a, uint32_t b) { return __umulhi(a, b); }
ACTNN_DEVICE uint64_t high_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

// A GPU has no divider, so divide by a multiplication that is at most one short.
template <class Number>
struct Divisor {
  Number value, reciprocal;

  explicit Divisor(Number by) : value(by), reciprocal(Number(-1) / by) {}

  ACTNN_DEVICE Number divide(Number number, Number& remainder) const {
    const Number quotient = high_product(number, reciprocal);
    remainder = number - quotient * value;
    const bool short_by_one = remainder >= value;
    remainder -= short_by_one ? value : 0;
    return quotient + short_by_one;
  }
};

struct DeviceAxis {
  // How a lane's eight neighbours fall into channels.
  enum Kind { kUnused, kOneChannel, kEightChannels, kAnyhow };

  const float* table;
  Divisor<uint64_t> inner, channels;
  Divisor<uint32_t> short_inner, short_channels;  // a fifth of the instructions, where they fit
  Kind kind;
  uint32_t block_within, block_channels;  // the step from one block to the next

  DeviceAxis(const actnn_axis& axis, int64_t count)
      : table(axis.table),
        inner(table ? axis.inner : 1),
        channels(table ? axis.channels : 1),
        short_inner(uint32_t(least(inner.value, UINT32_MAX))),
        short_channels(uint32_t(least(channels.value, UINT32_MAX))) {
    const bool small = count <= UINT32_MAX && inner.value < 1u << 31 && channels.value < 1u << 31;
    const bool wide = inner.value == 1 && channels.value % 8 == 0 && is_aligned(table, 16);
    kind = !table                          ? kUnused
           : small && inner.value % 8 == 0 ? kOneChannel
           : small && wide                 ? kEightChannels
                                           : kAnyhow;
    block_within = uint32_t(kBlock % inner.value);
    block_channels = uint32_t(kBlock / inner.value % channels.value);
  }

  ACTNN_DEVICE Cursor locate(int64_t index) const {
    uint64_t within, channel;
    channels.divide(inner.divide(index, within), channel);
    return Cursor(channel, within);
  }

  // `first` is the index of x[0][0]. `last` is the last element that exists: the padding behind
  // it repeats it, and must get its channel.
  template <bool Packing>
  ACTNN_DEVICE void apply(Share& x, int64_t first, int64_t last) const {
    if (kind == kUnused) return;
    const float* factors = table + channels.value;
    if (kind == kAnyhow || !ACTNN_USUALLY(first + 3 * kBlock + 7 <= last)) {
      ACTNN_UNROLL
      for (int block = 0; block < 4; ++block) {
        const int64_t start = first + block * kBlock;
        Cursor at = locate(least(start, last));
        ACTNN_UNROLL
        for (int i = 0; i < 8; ++i) {
          x[block][i] = affine<Packing>(x[block][i], table[at.channel], factors[at.channel]);
          if (start + i < last) at.next(inner.value, channels.value);
        }
      }
      return;
    }
    const uint32_t run = short_inner.value, count = short_channels.value;
    uint32_t channel, within = 0;
    const uint32_t index = uint32_t(first);
    short_channels.divide(kind == kOneChannel ? short_inner.divide(index, within) : index, channel);
    ACTNN_UNROLL
    for (int block = 0; block < 4; ++block) {
      if (kind == kOneChannel) {
        const float shift = table[channel], factor = factors[channel];
        ACTNN_UNROLL
        for (int i = 0; i < 8; ++i) x[block][i] = affine<Packing>(x[block][i], shift, factor);
        within += block_within;
        if (within >= run) within -= run, ++channel;
      } else {
        float shift[8], factor[8];
        load_wide(table + channel, shift);
        load_wide(factors + channel, factor);
        ACTNN_UNROLL
        for (int i = 0; i < 8; ++i) x[block][i] = affine<Packing>(x[block][i], shift[i], factor[i]);
      }
      channel += block_channels;
      if (channel >= count) channel -= count;
    }
  }
};

// The parts of actnn_format that a kernel reads, with all that the host can work out beforehand.
struct DeviceFormat {
  int64_t count;
  Sections at;
  DeviceAxis outer, inner;
  const int64_t* starts;
  int bits;
  bool dither, rotate;

  explicit DeviceFormat(const actnn_format& format)
      : count(format.count),
        at(sections_of(format.count, format.bits)),
        outer(format.axes[0], format.count),
        inner(format.axes[1], format.count),
        starts(format.starts),
        bits(format.bits),
        dither(format.dither),
        rotate(format.rotate) {}

  ACTNN_DEVICE Place place(int64_t group) const {
    if (ACTNN_USUALLY(!starts)) return {group * bits, bits};
    return place_of(starts, count, bits, group);
  }
};

ACTNN_DEVICE void flip_signs(Share& x, uint64_t seed, int lane, float magnitude) {
  const uint32_t signs = rotation_signs(seed, lane / 4) >> lane % 4 * 8;
  ACTNN_EACH(block, i) x[block][i] *= signs >> i & 1 ? -magnitude : magnitude;
}

ACTNN_DEVICE void hadamard(Share& x, int lane) {
  ACTNN_UNROLL
  for (int block = 0; block < 4; ++block) butterflies(x[block]);
  ACTNN_UNROLL
  for (int reach = 1; reach < kLanes; reach *= 2) {
    const float sign = lane & reach ? -1.0f : 1.0f;  // the product is exact, so it may be fused
    ACTNN_EACH(block, i)
    x[block][i] = fmaf(x[block][i], sign, __shfl_xor_sync(kWholeWarp, x[block][i], reach));
  }
}

}  // namespace
