// The arithmetic that decides the codes, shared by every native back end and mirrored by
// codec/code_reference.py. Multiplies and adds must not be fused, or the back ends would disagree.
#pragma once

#include "jobs.h"

#ifdef __CUDACC__
#define ACTNN_INLINE __device__ __forceinline__
#define ACTNN_UNROLL _Pragma("unroll")
#elif !defined(ACTNN_INLINE)
#define ACTNN_INLINE inline __attribute__((always_inline))
#define ACTNN_UNROLL _Pragma("GCC unroll 8")
#endif

// No linkage: the linker must never give the portable path a copy compiled for AVX2.
namespace {

constexpr int kGroup = 256;  // elements that share a range
constexpr int kBlock = 64;   // elements that are rotated together
constexpr int kLanes = 8;    // a lane owns 8 neighbouring elements of each block in a group
constexpr int kSeedBytes = 8;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
constexpr uint32_t kGolden = 0x9E3779B9u;
constexpr uint32_t kMixFirst = 0x85EBCA6Bu, kMixSecond = 0xC2B2AE35u;

template <class To, class From>
ACTNN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ACTNN_INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }
ACTNN_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
ACTNN_INLINE int64_t clamped(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : least(x, high);
}

ACTNN_INLINE bool is_aligned(const void* pointer, uint64_t bytes) {
  return (reinterpret_cast<uint64_t>(pointer) & (bytes - 1)) == 0;
}

// ---- Element types

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr float kLargest = 3.4028234663852886e38f;
template <>
constexpr float kLargest<BFloat16> = 3.3895313892515355e38f;
template <>
constexpr float kLargest<Float16> = 65504.0f;

template <class Body>
ACTNN_INLINE void with_dtype(int dtype, Body body) {
  if (dtype == kFloat32) body(float{});
  if (dtype == kBFloat16) body(BFloat16{});
  if (dtype == kFloat16) body(Float16{});
}

// Of any number but NaN.
ACTNN_INLINE uint16_t nearest_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return uint16_t((bits + 0x7FFFu + (bits >> 16 & 1)) >> 16);
}

// ---- Where things lie in a payload

struct Sections {
  int64_t offsets, spans, seed, end;  // in bytes; the codes come first
};

ACTNN_INLINE int64_t code_bytes(int64_t count, int bits) {
  return ceil_div(count, kGroup) * (kGroup / 8) * bits;
}

ACTNN_INLINE Sections sections_of(int64_t count, int bits) {
  const int64_t groups = ceil_div(count, kGroup), offsets = code_bytes(count, bits);
  const int64_t spans = offsets + 4 * groups, seed = ceil_div(spans + 2 * groups, 8) * 8;
  return {offsets, spans, seed, count ? seed + kSeedBytes : 0};
}

// A group's width, and where its codes begin, in rows of kLanes words.
struct Place {
  int64_t row;
  int bits;
};

// Stays inside the codes whatever `starts` holds.
ACTNN_INLINE Place place_of(const int64_t* starts, int64_t count, int bits, int64_t group) {
  if (__builtin_expect(!starts, 1)) return {group * bits, bits};
  const int64_t rows = ceil_div(count, kGroup) * bits;
  const int64_t width =
      clamped(int64_t(uint64_t(starts[group + 1]) - uint64_t(starts[group])), 1, least(8, rows));
  return {clamped(starts[group], 0, rows - width), int(width)};
}

// ---- Noise

ACTNN_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 13)) * kMixSecond;
  return x ^ (x >> 16);
}

ACTNN_INLINE uint32_t group_key(uint64_t seed, int64_t group) {
  const uint32_t low = mix(uint32_t(seed) + uint32_t(group));
  return mix(low + uint32_t(seed >> 32) + uint32_t(group >> 32) * kGolden);
}

// One byte of noise for each of the elements 4 * quad ... 4 * quad + 3 of a group.
ACTNN_INLINE uint32_t quad_noise(uint32_t key, uint32_t quad) { return mix(key + quad * kGolden); }

// Five more bits of noise below the byte, shared by a group. Without them, values under
// 1/512 of a step, such as most probabilities of a large softmax, would always round to zero.
ACTNN_INLINE float fine_noise(uint32_t key) { return (float(key >> 27) - 15.5f) * (1.0f / 32); }

// Bit i says whether element 32 * half + i of every block changes sign before the rotation.
ACTNN_INLINE uint32_t rotation_signs(uint64_t seed, int half) { return group_key(seed, -1 - half); }

// ---- The grid of a group

struct Range {
  float offset;   // the least value, or NaN if any value is not finite
  uint16_t span;  // half of the range, which cannot overflow: 8 exponent and 8 fraction bits
};

ACTNN_INLINE Range range_of(float low, float high) {
  // The tiny term makes up for the bits that halving a subnormal drops.
  const float half = (high * 0.5f - low * 0.5f) + (high > low ? 0x1p-148f : 0.0f);
  if (!(half <= 0x1.ffp127f)) return {bit_cast<float>(0x7FC00000u), 0};
  return {low + 0.0f, uint16_t((bit_cast<uint32_t>(half) + 0x7FFFu) >> 15)};
}

ACTNN_INLINE float half_range(Range range) { return bit_cast<float>(uint32_t(range.span) << 15); }

// A power of two that brings a huge or tiny group to where nothing overflows or underflows.
ACTNN_INLINE float boost_of(float half) {
  return half > 0x1p100f ? 0x1p-32f : half > 0 && half < 0x1p-64f ? 0x1p64f : 1.0f;
}

// code = (rint((x * boost - offset) * gain + fine) + noise byte) >> 8
struct Encoder {
  float boost, offset, gain, fine;
};

ACTNN_INLINE Encoder encoder_of(Range range, int bits, uint32_t key) {
  const float half = half_range(range), boost = boost_of(half);
  const float gain = half > 0 ? float(128 * ((1 << bits) - 1)) / (half * boost) : 0.0f;
  return {boost, range.offset * boost, gain, fine_noise(key)};
}

// x = ((256 * code + 255 - noise byte) * unit + base) / boost; without dither, 256 * code alone.
struct Decoder {
  float boost, base, unit;
};

ACTNN_INLINE Decoder decoder_of(Range range, int bits, bool dither, uint32_t key) {
  const float half = half_range(range), boost = boost_of(half);
  const float unit = half * boost / float(128 * ((1 << bits) - 1));
  const float lead = dither ? 127.5f + fine_noise(key) : 0.0f;
  return {boost, range.offset * boost - lead * unit, unit};
}

// ---- Codes to words and back

template <int Bits>
struct Width {
  static constexpr int kBits = Bits;
};

// Only the few steps that depend on the width are compiled eight times, not whole kernels.
template <int Low = 1, int High = 8, class Body>
ACTNN_INLINE void with_bits(int bits, Body body) {
  if constexpr (Low == High)
    body(Width<Low>{});
  else if (bits <= (Low + High) / 2)
    with_bits<Low, (Low + High) / 2>(bits, body);
  else
    with_bits<(Low + High) / 2 + 1, High>(bits, body);
}

// A lane's 32 codes are 8 quads, a code a byte. Each byte column of the quads becomes one
// little-endian bit stream through the same column of `Bits` words. Word is uint32_t or a vector.
template <int Bits, class Word>
ACTNN_INLINE void squeeze(const Word (&quads)[8], Word (&words)[Bits]) {
  ACTNN_UNROLL
  for (int w = 0; w < Bits; ++w) words[w] = Word{};
  ACTNN_UNROLL
  for (int q = 0; q < 8; ++q) {
    const int word = q * Bits / 8, shift = q * Bits % 8, room = 8 - shift;
    if (room >= Bits) {
      words[word] |= quads[q] << shift;
    } else {
      const uint32_t fits = 0x01010101u * ((1u << room) - 1);
      words[word] |= (quads[q] & fits) << shift;
      words[(word + 1) % Bits] |= (quads[q] & ~fits) >> room;
    }
  }
}

template <int Bits, class Word>
ACTNN_INLINE void spread(const Word (&words)[Bits], Word (&quads)[8]) {
  constexpr uint32_t whole = 0x01010101u * ((1u << Bits) - 1);
  ACTNN_UNROLL
  for (int q = 0; q < 8; ++q) {
    const int word = q * Bits / 8, shift = q * Bits % 8, room = 8 - shift;
    const uint32_t fits = 0x01010101u * ((1u << room) - 1) & whole;
    quads[q] = (words[word] >> shift) & fits;
    if (room < Bits) quads[q] |= (words[(word + 1) % Bits] << room) & (whole & ~fits);
  }
}

ACTNN_INLINE void store_lane(const uint32_t (&quads)[8], uint32_t* codes, Place place, int lane) {
  uint32_t* out = codes + place.row * kLanes + lane;
  with_bits(place.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    uint32_t words[kBits];
    squeeze<kBits>(quads, words);
    ACTNN_UNROLL
    for (int w = 0; w < kBits; ++w) out[w * kLanes] = words[w];
  });
}

ACTNN_INLINE void load_lane(const uint32_t* codes, Place place, int lane, uint32_t (&quads)[8]) {
  const uint32_t* in = codes + place.row * kLanes + lane;
  with_bits(place.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    uint32_t words[kBits];
    ACTNN_UNROLL
    for (int w = 0; w < kBits; ++w) words[w] = in[w * kLanes];
    spread<kBits>(words, quads);
  });
}

// Which four elements of the group a lane's quad holds, counted in fours.
ACTNN_INLINE int quad_index(int lane, int quad) { return quad / 2 * 16 + lane * 2 + quad % 2; }

// The three stages of the Hadamard transform within 8 values, or across 8 vectors.
template <class Value>
ACTNN_INLINE void butterflies(Value (&v)[8]) {
  ACTNN_UNROLL
  for (int reach = 1; reach < 8; reach *= 2) {
    ACTNN_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i & reach) continue;
      const Value a = v[i], b = v[i + reach];
      v[i] = a + b;
      v[i + reach] = a - b;
    }
  }
}

// ---- Masks

// Bits [start, start + count) of a mask, for count <= 8, reading no byte beyond them.
ACTNN_INLINE uint32_t mask_bits(const uint8_t* mask, int64_t start, int count) {
  const int shift = int(start & 7);
  const uint32_t next = shift + count > 8 ? mask[(start >> 3) + 1] : 0u;
  return (mask[start >> 3] | next << 8) >> shift;
}

ACTNN_INLINE bool is_between(float x, float low, float high) { return !(x <= low) & !(x >= high); }

ACTNN_INLINE float scaled(float value, float factor) { return factor == 0 ? 0.0f : value * factor; }

ACTNN_INLINE float rectified(float value, bool keep_negative_zero) {
  return value < 0 || (value == 0 && !keep_negative_zero) ? 0.0f : value;
}

// ---- Channels

// Steps through i / inner % channels without dividing again.
struct Cursor {
  int64_t channel, within;

  ACTNN_INLINE Cursor(int64_t channel_, int64_t within_) : channel(channel_), within(within_) {}

  ACTNN_INLINE Cursor(int64_t index, int64_t inner, int64_t channels) {
    const int64_t run = index / inner;
    channel = run % channels;
    within = index - run * inner;
  }

  ACTNN_INLINE void next(int64_t inner, int64_t channels) {
    if (++within < inner) return;
    within = 0;
    if (++channel == channels) channel = 0;
  }
};

}  // namespace
