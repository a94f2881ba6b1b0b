// The arithmetic that decides the codes, shared by every native back end and mirrored by
// codec/code_reference.py. All give the same bits unless multiplies and adds are fused, which only
// a GPU does, and only for payloads that are never stored.
#pragma once

#include "jobs.h"

#ifdef __CUDACC__
#define ACTNN_INLINE __device__ __forceinline__
#define ACTNN_UNROLL _Pragma("unroll")
#define ACTNN_TABLE __constant__ const
#elif !defined(ACTNN_INLINE)
#define ACTNN_INLINE inline __attribute__((always_inline))
#define ACTNN_UNROLL _Pragma("GCC unroll 8")
#endif
#ifndef ACTNN_TABLE
#define ACTNN_TABLE constexpr
#endif

// On a GPU a rare path starts by raising a profiler's event, which has no other effect. That keeps
// it out of line, and experiments/cuda_instructions.py leaves it out of its count.
#ifdef __CUDA_ARCH__
#define ACTNN_USUALLY(condition) \
  (__builtin_expect(bool(condition), 1) || ([] { asm volatile("pmevent 0;"); }(), false))
#else
#define ACTNN_USUALLY(condition) __builtin_expect(bool(condition), 1)
#endif

// No linkage: the linker must never give the portable path a copy compiled for AVX2.
namespace {

constexpr int kGroup = 256;  // elements that share a range
constexpr int kBlock = 64;   // a quarter of a group
constexpr int kLanes = 8;    // a lane owns 8 neighbouring elements of each block: 32 in all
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

#ifdef __CUDA_ARCH__
ACTNN_INLINE float unfused_difference(float a, float b) { return __fsub_rn(a, b); }

// For a normal number of at most 9 significant bits, one step of Newton's method rounds correctly.
ACTNN_INLINE float short_reciprocal(float x) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return fmaf(guess, fmaf(-x, guess, 1.0f), guess);
}
#else
ACTNN_INLINE float unfused_difference(float a, float b) { return a - b; }
ACTNN_INLINE float short_reciprocal(float x) { return 1 / x; }
#endif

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

// Of the nth lane of a tensor. For any seed, no two of 2^32 lanes have the same key.
ACTNN_INLINE uint32_t lane_key(uint64_t seed, uint32_t nth) {
  uint32_t x = (uint32_t(seed) + nth) * kMixFirst + kGolden;
  x = (x ^ (x >> 16) ^ uint32_t(seed >> 32)) * kMixSecond;
  return x ^ (x >> 15);
}

// Odd numbers with no simple ratios: the fractions of the square roots of the first primes.
ACTNN_INLINE constexpr uint32_t quad_multiplier(int quad) {
  constexpr uint32_t kRoots[8] = {0x6A09E667u, 0xBB67AE85u, 0x3C6EF373u, 0xA54FF53Bu,
                                  0x510E527Fu, 0x9B05688Du, 0x1F83D9ABu, 0x5BE0CD19u};
  return kRoots[quad] | 0x80000000u;
}

// One byte of noise for each of the four elements of a lane's quad, in two instructions.
ACTNN_INLINE uint32_t quad_noise(uint32_t key, int quad) {
  const uint64_t product = uint64_t(key) * quad_multiplier(quad);
  return uint32_t(product) ^ uint32_t(product >> 32);
}

// ---- The grid of a group

// A level is a 256th of a step. It is computed as a whole number in the low bits of the float 2^23:
// on a GPU, a conversion would run at an eighth of the speed of an addition.
constexpr uint32_t kLifted = 0x4B000000u;

// What follows from a width. Up to 7 bits, that float has room for 8 more bits below the level.
// They take five more bits of noise, shared by a lane. Without those, values under 1/512 of a step,
// such as most probabilities of a large softmax, would always round to zero.
struct Levels {
  float unit;        // a level, as a share of half the range
  float gain;        // the reciprocal of that, with the bits below the level
  float below;       // 256 if there are such bits, else 1
  float middle;      // 2^(bits + 7): the middle of the levels, and half a step
  uint32_t fine;     // the mask of the five bits
  uint32_t lift[2];  // the least value's level, and a rotated zero's, as lifted floats
  uint32_t bytes;    // picks the levels of two such floats, as `__byte_perm` takes it
};

ACTNN_INLINE constexpr Levels levels_for(int bits) {
  const uint32_t half = 128 * ((1 << bits) - 1), shift = bits < 8 ? 8 : 0;
  const uint32_t lift = kLifted + (shift ? 4 : 0);
  return {1.0f / float(half),       float(half << shift), float(1 << shift),
          float(128 << bits),       shift ? 0xF8u : 0,    {lift, lift + (half << shift)},
          shift ? 0x6521u : 0x5410u};
}

ACTNN_TABLE Levels kLevels[9] = {{},
                                 levels_for(1),
                                 levels_for(2),
                                 levels_for(3),
                                 levels_for(4),
                                 levels_for(5),
                                 levels_for(6),
                                 levels_for(7),
                                 levels_for(8)};

// A span is half of a group's range, which cannot overflow, with 8 exponent and 8 fraction bits.
constexpr uint32_t kNotFinite = 0xFF80u;

ACTNN_INLINE uint32_t rounded_up(float half) { return (bit_cast<uint32_t>(half) + 0x7FFFu) >> 15; }

ACTNN_INLINE uint32_t span_of(float half) {
  return half <= 0x1.ffp127f ? rounded_up(half) : kNotFinite;
}

ACTNN_INLINE float half_range(float low, float high) {
  // The tiny term makes up for the bits that halving a subnormal drops.
  return (high * 0.5f - low * 0.5f) + (high > low ? 0x1p-148f : 0.0f);
}

ACTNN_INLINE float span_value(uint32_t span) { return bit_cast<float>(span << 15); }

// Whether it lies from 2^-64 to 2^100, where nothing overflows or underflows.
ACTNN_INLINE bool is_ordinary(uint32_t span) { return span - 0x3F00u <= 0xE300u - 0x3F00u; }

// The power of two that brings any other group there.
ACTNN_INLINE float boost_of(uint32_t span) {
  return is_ordinary(span) || !span ? 1.0f : span < 0x3F00u ? 0x1p64f : 0x1p-32f;
}

// A constant or non-finite group is packed as zeros in a half range of 1.
ACTNN_INLINE bool has_grid(uint32_t span) { return span && span != kNotFinite; }

// Rotated values lie around 0, so they need no offset. In its place each lane has four bits: by how
// many eighths of an octave its own largest magnitude lies below the group's.
ACTNN_INLINE uint32_t drop_of(float half, float own) {
  const uint32_t drop = (bit_cast<uint32_t>(half) - bit_cast<uint32_t>(own)) >> 20;
  return drop < 15 ? drop : 15;
}

// Rounded up to 8 significant bits, so that its product with any level is exact.
ACTNN_INLINE float rotated_unit(float half, uint32_t drop, const Levels& levels) {
  const float unit = bit_cast<float>(bit_cast<uint32_t>(half) - (drop << 20)) * levels.unit;
  return bit_cast<float>((bit_cast<uint32_t>(unit) + 0xFFFFu) & 0xFFFF0000u);
}

// The level is in the bits of (x - offset) * gain + lift, and the code is
// (level + 255 - noise byte) >> 8.
struct Encoder {
  float gain, lift;
};

template <bool Rotate>
ACTNN_INLINE Encoder encoder_of(float half, uint32_t drop, const Levels& levels, uint32_t key) {
  const float gain = Rotate ? short_reciprocal(rotated_unit(half, drop, levels)) * levels.below
                            : short_reciprocal(half) * levels.gain;
  return {gain, bit_cast<float>(levels.lift[Rotate] + (key >> 24 & levels.fine))};
}

// x = (256 * code + fraction) * unit + base
struct Decoder {
  float unit, base;
};

// Rotated fractions have a mean of 128, which a base can cancel exactly.
template <bool Rotate, class Word>
ACTNN_INLINE Word fractions_of(Word noise, bool dither) {
  if constexpr (Rotate) return dither ? noise | 0x01010101u : Word{} + 0x80808080u;
  return dither ? noise : Word{};
}

ACTNN_INLINE Decoder rotated_decoder(float half, uint32_t drop, const Levels& levels) {
  const float unit = rotated_unit(half, drop, levels);
  return {unit, -levels.middle * unit};
}

ACTNN_INLINE Decoder plain_decoder(float half, float offset, const Levels& levels, bool dither,
                                   uint32_t key) {
  const float unit = half * levels.unit;
  // 127.5, plus what the finer noise has added beyond half a level.
  const uint32_t fine = (key >> 24 & levels.fine) | (~levels.fine & 0x80u) | (levels.lift[0] & 4);
  const float lead = bit_cast<float>(0x42FE0000u + (fine << 9));
  return {unit, dither ? offset - lead * unit : offset};
}

// Of a group that has no grid: it gives the offset, or 0 if rotated, or NaN.
template <bool Rotate>
ACTNN_INLINE Decoder constant_decoder(uint32_t span, float offset) {
  return {0.0f, Rotate ? span_value(span) : offset};
}

// ---- Rotation

// Each half of a lane is multiplied by these signs, then by the Hadamard matrix over 16. They are
// the Rudin-Shapiro sequence, whose spectrum is flat: no constant, and no pattern with a period of
// 2, 4 or 8, can pile up in one place.
constexpr int kRotated = 16;

ACTNN_INLINE constexpr bool is_flipped(int nth) { return 0xB848 >> nth % kRotated & 1; }

// The stages of the Hadamard transform that pair values from `First` to below `End` places apart.
template <int First, int End, class Value, int Count>
ACTNN_INLINE void butterflies(Value (&v)[Count]) {
  if constexpr (First < End) {
    ACTNN_UNROLL
    for (int nth = 0; nth < Count / 2; ++nth) {
      const int i = nth / First * 2 * First + nth % First;
      const Value a = v[i], b = v[i + First];
      v[i] = a + b;
      v[i + First] = a - b;
    }
    butterflies<2 * First, End>(v);
  }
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

// The bits of `a` where the mask is set, and those of `b` elsewhere.
template <class Word>
ACTNN_INLINE Word selected(uint32_t mask, Word a, Word b) {
#ifdef __CUDA_ARCH__  // the compiler would make two instructions of it
  asm("lop3.b32 %0, %1, %0, %2, 0xCA;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
#else
  return (a & mask) | (b & ~mask);
#endif
}

// A lane's 32 codes are 8 quads, a code a byte. Each byte column of the quads becomes one
// little-endian bit stream through the same column of `Bits` words. Word is uint32_t or a vector.
template <int Bits, class Word>
ACTNN_INLINE void squeeze(const Word (&quads)[8], Word (&words)[Bits]) {
  ACTNN_UNROLL
  for (int q = 0; q < 8; ++q) {
    const int word = q * Bits / 8, shift = q * Bits % 8, room = 8 - shift;
    // Above what a word holds so far lie stray bits, which the next quad replaces.
    const uint32_t held = 0x01010101u * ((1u << shift) - 1);
    if (!shift)
      words[word] = quads[q];
    else if (8 % Bits == 0)
      words[word] += quads[q] << shift;
    else
      words[word] = selected(held, words[word], quads[q] << shift);
    if (room < Bits) words[(word + 1) % Bits] = quads[q] >> room;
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

// `out` is the lane's word in the first of the group's rows.
ACTNN_INLINE void store_lane(const uint32_t (&quads)[8], uint32_t* out, int bits) {
  with_bits(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    uint32_t words[kBits];
    squeeze<kBits>(quads, words);
    ACTNN_UNROLL
    for (int w = 0; w < kBits; ++w) out[w * kLanes] = words[w];
  });
}

ACTNN_INLINE void load_lane(const uint32_t* in, int bits, uint32_t (&quads)[8]) {
  with_bits(bits, [&](auto width) {
    constexpr int kBits = decltype(width)::kBits;
    uint32_t words[kBits];
    ACTNN_UNROLL
    for (int w = 0; w < kBits; ++w) words[w] = in[w * kLanes];
    spread<kBits>(words, quads);
  });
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
