// Packs and unpacks the group that a team of eight lanes holds.
#pragma once

#include "tiles.cuh"

namespace {

// The parts of a payload. The constants are where its codes, offsets, spans and seed lie, then its
// number of elements, its width, and whether it has dither.
template <class Byte>
struct Payload {
  Byte* bytes;
  const char* starts;  // null if all groups have one width
  const int64_t* k;

  template <class T>
  ACTNN_INLINE T* part(int nth) const {
    return reinterpret_cast<T*>(bytes + k[nth]);
  }

  template <bool Uneven>
  ACTNN_INLINE Place place(int64_t group) const {
    if constexpr (Uneven)
      return place_of(reinterpret_cast<const int64_t*>(starts), k[4], int(k[5]), group);
    return {group * int(ACTNN_WIDTH(k[5])), int(ACTNN_WIDTH(k[5]))};
  }
};

// The signs of the eight elements that a lane has in every block.
ACTNN_INLINE uint32_t signs_of(uint64_t seed, int lane) {
  return rotation_signs(seed, lane / 4) >> lane % 4 * 8;
}

ACTNN_INLINE void flip_signs(Eight& x, uint32_t signs, float magnitude) {
  ACTNN_EACH(i, 8) x[i] *= signs >> i & 1 ? -magnitude : magnitude;
}

ACTNN_INLINE void hadamard(Eight& x, int lane) {
  butterflies(x);
  ACTNN_UNROLL
  for (int reach = 1; reach < kLanes; reach *= 2) {
    const float sign = lane & reach ? -1.0f : 1.0f;  // the product is exact, so it may be fused
    ACTNN_EACH(i, 8) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kWholeWarp, x[i], reach));
  }
}

// Each level is placed in the low bits of the float 2^23: a conversion would run at an eighth
// of the speed of the subtraction that this costs.
ACTNN_INLINE void decode_quad(uint32_t codes, uint32_t fraction, Decoder d, float* x) {
  const uint32_t pairs[2] = {__byte_perm(fraction, codes, 0x5140),
                             __byte_perm(fraction, codes, 0x7362)};
  ACTNN_EACH(i, 4) {
    const uint32_t lifted = __byte_perm(pairs[i / 2], 0x4B000000u, i % 2 ? 0x7632 : 0x7610);
    x[i] = (bit_cast<float>(lifted) - 0x1p23f) * d.unit + d.base;
  }
}

// A lane's codes of one group, and all that it takes to decode them.
template <bool Rotate, bool Uneven>
struct Codes {
  uint32_t quads[8], key, dithered, signs;
  Decoder decoder;
  int lane;

  template <class Tile>
  ACTNN_INLINE Codes(const Tile& at, const Payload<const char> from) : lane(at.lane) {
    const int64_t group = (at.first - lane * 8 < at.end ? at.first : at.start) / kGroup;
    const Range range = {from.part<const float>(1)[group], from.part<const uint16_t>(2)[group]};
    const uint64_t seed = *from.part<const uint64_t>(3);
    const Place place = from.place<Uneven>(group);
    load_lane(from.part<const uint32_t>(0), place, lane, quads);
    key = group_key(seed, group), dithered = from.k[6] ? ~0u : 0u, signs = signs_of(seed, lane);
    decoder = decoder_of(range, place.bits, dithered != 0, key);
  }

  ACTNN_INLINE void decode(int b, Eight& x) const {
    ACTNN_EACH(half, 2) {
      const int q = 2 * b + half;
      decode_quad(quads[q], ~quad_noise(key, quad_index(lane, q)) & dithered, decoder,
                  x + 4 * half);
    }
    if (!ACTNN_USUALLY(decoder.boost == 1)) {
      ACTNN_EACH(i, 8) x[i] *= decoder.boost < 1 ? 0x1p32f : 0x1p-64f;
    }
    if constexpr (Rotate) hadamard(x, lane), flip_signs(x, signs, 1.0f);
  }
};

ACTNN_INLINE Range group_range(const Share& x) {
  float low = x[0][0], high = low;
  ACTNN_EACH(b, 4)
  ACTNN_EACH(i, 8) low = min_or_nan(low, x[b][i]), high = max_or_nan(high, x[b][i]);
  ACTNN_UNROLL
  for (int reach = 1; reach < kLanes; reach *= 2) {
    low = min_or_nan(low, __shfl_xor_sync(kWholeWarp, low, reach));
    high = max_or_nan(high, __shfl_xor_sync(kWholeWarp, high, reach));
  }
  return range_of(low, high);
}

// Four codes, a byte each. Levels and noise are added as pairs of 16-bit numbers.
ACTNN_INLINE uint32_t encode_quad(const float* x, Encoder e, uint32_t noise) {
  uint32_t level[4];
  ACTNN_EACH(i, 4) level[i] = bit_cast<uint32_t>((x[i] - e.offset) * e.gain + e.fine + kRounder);
  const uint32_t even = __byte_perm(level[0], level[2], 0x5410) + (noise & 0x00FF00FFu);
  const uint32_t odd = __byte_perm(level[1], level[3], 0x5410) + __byte_perm(noise, 0, 0x4341);
  return __byte_perm(even, odd, 0x7351);
}

// The last group is filled up with the last element. The whole block calls this, or none of it.
template <class Tile>
ACTNN_INLINE void repeat_last(const Tile& at, Share& x) {
  uint32_t last = 0;
  ACTNN_EACH(b, 4)
  ACTNN_EACH(i, 8) last = at.index(b) + i + 1 == at.end ? bit_cast<uint32_t>(x[b][i]) : last;
  ACTNN_UNROLL
  for (int reach = 1; reach < kLanes; reach *= 2)
    last |= bit_cast<uint32_t>(__shfl_xor_sync(kWholeWarp, bit_cast<float>(last), reach));
  ACTNN_EACH(b, 4) ACTNN_EACH(i, 8) x[b][i] = at.has(b, i) ? x[b][i] : bit_cast<float>(last);
}

template <bool Rotate, bool Uneven, class Tile>
ACTNN_INLINE void pack(const Tile& at, const Payload<char> to, uint64_t seed, const Share& values) {
  Share x;
  ACTNN_EACH(b, 4) ACTNN_EACH(i, 8) x[b][i] = values[b][i];
  if (!ACTNN_USUALLY(at.end % kGroup == 0)) repeat_last(at, x);
  if constexpr (Rotate) {
    const uint32_t signs = signs_of(seed, at.lane);
    ACTNN_EACH(b, 4) flip_signs(x[b], signs, 1.0f / kBlock), hadamard(x[b], at.lane);
  }
  const Range range = group_range(x);
  if (!ACTNN_USUALLY(at.first - at.lane * 8 < at.end)) return;
  if (!ACTNN_USUALLY(at.first != 0)) {
    uint16_t* pad = to.part<uint16_t>(2) + ceil_div(to.k[4], kGroup);
    while (pad < to.part<uint16_t>(3)) *pad++ = 0;
    *to.part<uint64_t>(3) = seed;
  }
  const int64_t group = at.first / kGroup;
  if (at.lane == 0)
    to.part<float>(1)[group] = range.offset, to.part<uint16_t>(2)[group] = range.span;
  const uint32_t key = group_key(seed, group);
  const Place place = to.place<Uneven>(group);
  const Encoder encoder = encoder_of(range, place.bits, key);
  if (!ACTNN_USUALLY(encoder.boost == 1)) {
    ACTNN_EACH(b, 4) ACTNN_EACH(i, 8) x[b][i] *= encoder.boost;
  }
  uint32_t quads[8] = {};
  if (ACTNN_USUALLY(range.span != 0)) {
    ACTNN_EACH(q, 8)
    quads[q] = encode_quad(x[q / 2] + q % 2 * 4, encoder, quad_noise(key, quad_index(at.lane, q)));
  }
  store_lane(quads, to.part<uint32_t>(0), place, at.lane);
}

}  // namespace
