// Packs and unpacks the group that a team of eight lanes holds.
#pragma once

#include "tiles.cuh"

namespace {

// The parts of a payload. The constants are its width and its number of elements.
template <class Byte>
struct Payload {
  Byte *codes, *offsets, *spans, *seed;
  const char* starts;  // null if all groups have one width
  const int64_t* k;

  // Gives a group's width, and the number of the first of its rows of words.
  template <bool Uneven, class Index>
  ACTNN_INLINE int place(Index group, Index& row) const {
    if constexpr (Uneven) {
      const Place own = place_of(reinterpret_cast<const int64_t*>(starts), k[1], int(k[0]), group);
      return row = Index(own.row), own.bits;
    }
    return row = group * Index(k[0]), int(k[0]);
  }
};

template <class Tile>
ACTNN_INLINE uint32_t key_of(const Tile& at, uint64_t seed) {
  return lane_key(seed, uint32_t(at.group) * kLanes + at.lane);
}

// A lane's codes of one group, and all that it takes to decode them.
template <bool Rotate, bool Uneven, bool Dither>
struct Codes {
  float x[32];

  template <class Tile>
  ACTNN_INLINE Codes(const Tile& at, const Payload<const char> from) {
    typename Tile::Index group = at.group, row;
    const uint32_t span = reinterpret_cast<const uint16_t*>(from.spans)[group];
    const uint32_t word = reinterpret_cast<const uint32_t*>(from.offsets)[group];
    const uint32_t key = key_of(at, *reinterpret_cast<const uint64_t*>(from.seed));
    const int bits = from.template place<Uneven>(group, row);
    uint32_t quads[8];
    load_lane(reinterpret_cast<const uint32_t*>(from.codes) + (row * kLanes + at.lane), bits,
              quads);
    const auto decoder = [&](float half, float boost) {
      return Rotate
                 ? rotated_decoder(half, word >> 4 * at.lane & 15, kLevels[bits])
                 : plain_decoder(half, bit_cast<float>(word) * boost, kLevels[bits], Dither, key);
    };
    Decoder d = decoder(span_value(span), 1.0f);
    if (!ACTNN_USUALLY(is_ordinary(span)))
      d = has_grid(span) ? decoder(span_value(span) * boost_of(span), boost_of(span))
                         : constant_decoder<Rotate>(span, bit_cast<float>(word));
    // A rotated unit is short enough for this to be exact, which saves a subtraction an element.
    const float base = Rotate ? fmaf(-0x1p23f, d.unit, d.base) : d.base;
    ACTNN_EACH(q, 8) {
      const uint32_t fractions = fractions_of<Rotate>(quad_noise(key, q), Dither);
      const uint32_t pairs[2] = {__byte_perm(fractions, quads[q], 0x5140),
                                 __byte_perm(fractions, quads[q], 0x7362)};
      ACTNN_EACH(i, 4) {
        const uint32_t lifted = __byte_perm(pairs[i / 2], kLifted, i % 2 ? 0x7632 : 0x7610);
        const float level = bit_cast<float>(lifted);
        x[4 * q + i] = Rotate ? fmaf(level, d.unit, base) : (level - 0x1p23f) * d.unit + base;
      }
    }
    if (!ACTNN_USUALLY(is_ordinary(span))) {
      ACTNN_EACH(i, 32) x[i] *= 1 / boost_of(span);
    }
    if constexpr (Rotate) butterflies<1, kRotated>(x);
  }

  ACTNN_INLINE void decode(int b, Eight& out) const {
    ACTNN_EACH(i, 8) out[i] = Rotate && is_flipped(8 * b + i) ? -x[8 * b + i] : x[8 * b + i];
  }
};

template <class Pick>
ACTNN_INLINE float over_team(float x, Pick pick) {
  ACTNN_EACH(stage, 3) x = pick(x, __shfl_xor_sync(kWholeWarp, x, 1 << stage));
  return x;
}

// The last group is filled up with the last element. The whole block calls this, or none of it.
template <class Tile>
ACTNN_INLINE void repeat_last(const Tile& at, float (&x)[32]) {
  float last = 0;
  ACTNN_EACH(i, 32) last = at.index(i / 8) + i % 8 + 1 == at.end ? x[i] : last;
  last = over_team(last, [](float a, float b) { return bit_cast<uint32_t>(a) ? a : b; });
  ACTNN_EACH(i, 32) x[i] = at.is_inside(i / 8, i % 8) ? x[i] : last;
}

// Rotates a lane's values, and gives their largest magnitude, which is not finite if one is not.
// They come out 16 times too large, unless `Shrinks`.
template <bool Shrinks>
ACTNN_INLINE float rotate(float (&x)[32]) {
  ACTNN_EACH(i, 32) {
    if (is_flipped(i)) x[i] = -x[i];
    if (Shrinks) x[i] *= 1.0f / kRotated;
  }
  butterflies<1, 8>(x);
  // The larger of |a + b| and |a - b|. As whole numbers, Hopper compares three at a time.
  uint32_t largest = 0;
  ACTNN_EACH(i, 16) {
    const uint32_t size = bit_cast<uint32_t>(fabsf(x[i + i / 8 * 8]) + fabsf(x[i + i / 8 * 8 + 8]));
    largest = size > largest ? size : largest;
  }
  butterflies<8, kRotated>(x);
  return bit_cast<float>(largest);
}

// Four codes, a byte each. Levels and noise are added as pairs of 16-bit numbers.
ACTNN_INLINE uint32_t encode_quad(const float* x, Encoder e, uint32_t bytes, uint32_t noise) {
  uint32_t lifted[4];
  ACTNN_EACH(i, 4) lifted[i] = bit_cast<uint32_t>(x[i] * e.gain + e.lift);
  const uint32_t even = __byte_perm(lifted[0], lifted[2], bytes) + (~noise & 0x00FF00FFu);
  const uint32_t odd = __byte_perm(lifted[1], lifted[3], bytes) + ((~noise & 0xFF00FF00u) >> 8);
  return __byte_perm(even, odd, 0x7351);
}

// Standardised values are `Tame`: a sum of 16 of them does not overflow.
template <bool Rotate, bool Uneven, bool Tame, class Tile>
ACTNN_INLINE void pack(const Tile& at, const Payload<char> to, uint64_t seed, const Share& values) {
  constexpr float kShrink = Rotate && Tame ? 1.0f / kRotated : 1.0f;
  float x[32], low = 0, high = 0, own = 0, half;
  ACTNN_EACH(i, 32) x[i] = values[i / 8][i % 8];
  if constexpr (Tile::kEnding != kGroups)
    if (!ACTNN_USUALLY(at.end % kGroup == 0)) repeat_last(at, x);
  if constexpr (Rotate) {
    own = rotate<!Tame>(x) * kShrink;
    half = over_team(own, max_or_nan);
  } else {
    high = low = x[0];
    ACTNN_EACH(i, 31) low = min_or_nan(low, x[i + 1]), high = max_or_nan(high, x[i + 1]);
    low = over_team(low, min_or_nan), high = over_team(high, max_or_nan);
    half = high * 0.5f - low * 0.5f;  // `half_range`, if that is ordinary
  }
  typename Tile::Index group = at.group, row;
  const int bits = to.template place<Uneven>(group, row);
  const uint32_t key = key_of(at, seed);
  uint32_t span = rounded_up(half), drop = 0, quads[8];
  float offset = low + 0.0f;
  // Each path has a copy of this, so that they join on 8 registers of codes and not 32 of values.
  const auto encode = [&](float size, auto boosted) {
    if constexpr (Rotate) drop = drop_of(size, boosted(own, 1.0f));
    Encoder e = encoder_of<Rotate>(size, drop, kLevels[bits], key);
    e.gain *= kShrink;
    ACTNN_EACH(q, 8) {
      float y[4];
      ACTNN_EACH(i, 4) {
        y[i] = boosted(x[4 * q + i], 0.0f);
        // Fused with what made it, a value could fall outside its own range.
        if constexpr (!Rotate) y[i] = unfused_difference(y[i], boosted(low, 0.0f));
      }
      quads[q] = encode_quad(y, e, kLevels[bits].bytes, quad_noise(key, q));
    }
  };
  if (ACTNN_USUALLY(is_ordinary(span))) {
    encode(span_value(span), [](float value, float) { return value; });
  } else {
    span = span_of(Rotate ? half : half_range(low, high));
    if (span == kNotFinite) offset = bit_cast<float>(0x7FC00000u);
    const auto boosted = [&](float value, float stand_in) {
      return has_grid(span) ? value * boost_of(span) : stand_in;
    };
    encode(boosted(span_value(span), 1.0f), boosted);
  }
  uint32_t drops = drop << at.lane % 2 * 4;
  if constexpr (Rotate)
    drops |= bit_cast<uint32_t>(__shfl_xor_sync(kWholeWarp, bit_cast<float>(drops), 1));
  if (!at.is_live) return;
  // Lanes that share a place all write it, with one value: that costs less than choosing one.
  reinterpret_cast<uint16_t*>(to.spans)[group] = uint16_t(span);
  if constexpr (Rotate)
    to.offsets[(group * kLanes + at.lane) / 2] = char(drops);
  else
    reinterpret_cast<float*>(to.offsets)[group] = offset;
  store_lane(quads, reinterpret_cast<uint32_t*>(to.codes) + (row * kLanes + at.lane), bits);
  if (!ACTNN_USUALLY(at.first != 0)) {
    uint16_t* pad = reinterpret_cast<uint16_t*>(to.spans) + ceil_div(to.k[1], kGroup);
    while (pad < reinterpret_cast<uint16_t*>(to.seed)) *pad++ = 0;
    *reinterpret_cast<uint64_t*>(to.seed) = seed;
  }
}

}  // namespace
