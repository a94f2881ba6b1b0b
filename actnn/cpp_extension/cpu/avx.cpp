// The steps of the kernels in AVX2, FMA and F16C. Only this file is compiled for them, and once
// more for AVX-512, with which the steps of a program take vectors twice as wide.
#include <immintrin.h>

#include "instantiation.h"

namespace {

typedef uint32_t Words __attribute__((vector_size(32)));

ACTNN_INLINE __m256 load(const float* in) { return _mm256_loadu_ps(in); }

ACTNN_INLINE __m256 load(const BFloat16* in) {
  const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)in));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

ACTNN_INLINE __m256 load(const Float16* in) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)in));
}

ACTNN_INLINE void store(float* out, __m256 x) { _mm256_storeu_ps(out, x); }

ACTNN_INLINE void store(BFloat16* out, __m256 x) {
  const Words bits = (Words)x, nan = (Words)_mm256_cmp_ps(x, x, _CMP_UNORD_Q);
  const Words rounded = (bits + ((0x7FFFu + (bits >> 16 & 1)) & ~nan)) | (nan & 0x400000u);
  const __m256i wide = (__m256i)(rounded >> 16);
  _mm_storeu_si128((__m128i*)out, _mm_packus_epi32(_mm256_castsi256_si128(wide),
                                                   _mm256_extracti128_si256(wide, 1)));
}

ACTNN_INLINE void store(Float16* out, __m256 x) {
  _mm_storeu_si128((__m128i*)out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// The noise of one quad of each lane: `quad_noise` on a vector.
ACTNN_INLINE Words noise_of(const Lanes& lanes, int quad) {
  const __m256i keys = _mm256_load_si256((const __m256i*)lanes.keys), zero = _mm256_setzero_si256();
  const __m256i by = _mm256_set1_epi32(quad_multiplier(quad));
  const __m256 front = (__m256)_mm256_mul_epu32(_mm256_unpacklo_epi32(keys, zero), by);
  const __m256 back = (__m256)_mm256_mul_epu32(_mm256_unpackhi_epi32(keys, zero), by);
  return (Words)_mm256_shuffle_ps(front, back, 0x88) ^ (Words)_mm256_shuffle_ps(front, back, 0xDD);
}

// Swaps between two quads of eight lanes each, and two sets of four lanes with both their quads.
ACTNN_INLINE void swap_halves(Words& a, Words& b) {
  const Words first = (Words)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x20);
  b = (Words)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31), a = first;
}

// The signs of a lane's elements from `first` on, times a magnitude.
ACTNN_INLINE __m256 signs_from(int first, float magnitude) {
  __m256 signs = {};
  ACTNN_UNROLL
  for (int i = 0; i < 8; ++i) signs[i] = is_flipped(first + i) ? -magnitude : magnitude;
  return signs;
}

// Element i of the result is the largest element of vector i.
ACTNN_INLINE __m256i largest_of_each(const __m256i (&v)[8]) {
  __m256i pairs[4], quads[2];
  ACTNN_UNROLL
  for (int i = 0; i < 4; ++i)
    pairs[i] = _mm256_max_epu32(_mm256_unpacklo_epi32(v[2 * i], v[2 * i + 1]),
                                _mm256_unpackhi_epi32(v[2 * i], v[2 * i + 1]));
  ACTNN_UNROLL
  for (int i = 0; i < 2; ++i)
    quads[i] = _mm256_max_epu32(_mm256_unpacklo_epi64(pairs[2 * i], pairs[2 * i + 1]),
                                _mm256_unpackhi_epi64(pairs[2 * i], pairs[2 * i + 1]));
  return _mm256_max_epu32(_mm256_permute2x128_si256(quads[0], quads[1], 0x20),
                          _mm256_permute2x128_si256(quads[0], quads[1], 0x31));
}

// The stages of the Hadamard transform within one vector. Exact products may be fused.
ACTNN_INLINE __m256 butterflies_within(__m256 x) {
  x = _mm256_fmadd_ps(x, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(x, 0xB1));
  x = _mm256_fmadd_ps(x, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(x, 0x4E));
  return _mm256_fmadd_ps(x, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1),
                         _mm256_permute2f128_ps(x, x, 1));
}

ACTNN_INLINE __m256 bits_as_signs(uint8_t bits) {
  const __m256i shifts = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
  return (__m256)_mm256_sllv_epi32(_mm256_set1_epi32(bits), shifts);
}

template <class Pick>
ACTNN_INLINE float reduce(__m256 x, Pick pick) {
  x = pick(x, _mm256_permute2f128_ps(x, x, 1));
  x = pick(x, _mm256_permute_ps(x, 0x4E));
  return _mm256_cvtss_f32(pick(x, _mm256_permute_ps(x, 0xB1)));
}

#ifdef __AVX512F__
struct VectorAccess {
  static ACTNN_INLINE Floats read_vector(const float* in) { return _mm512_loadu_ps(in); }

  static ACTNN_INLINE Floats read_vector(const BFloat16* in) {
    return Floats(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)in))) << 16);
  }

  static ACTNN_INLINE Floats read_vector(const Float16* in) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)in));
  }

  static ACTNN_INLINE void write_vector(float* out, Floats x) { _mm512_storeu_ps(out, x); }

  static ACTNN_INLINE void write_vector(BFloat16* out, Floats x) {
    const Bits bits = x == x ? Bits(VectorBasics::to_bfloat16(x)) : Bits(x) | 0x400000u;
    _mm256_storeu_si256((__m256i*)out, _mm512_cvtepi32_epi16(__m512i(bits >> 16)));
  }

  static ACTNN_INLINE void write_vector(Float16* out, Floats x) {
    _mm256_storeu_si256((__m256i*)out, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }

  static ACTNN_INLINE void stream_vector(float* out, Floats x) { _mm512_stream_ps(out, x); }

  // The mask may end after the first byte.
  static ACTNN_INLINE Floats masked(Floats x, const uint8_t* bits, int i, int count) {
    return _mm512_maskz_mov_ps(bits[i / 8] | (i + 8 < count ? bits[i / 8 + 1] << 8 : 0), x);
  }
};
#else
struct VectorAccess {
  template <class T>
  static ACTNN_INLINE Floats read_vector(const T* in) {
    return load(in);
  }

  template <class T>
  static ACTNN_INLINE void write_vector(T* out, Floats x) {
    store(out, x);
  }

  static ACTNN_INLINE void stream_vector(float* out, Floats x) { _mm256_stream_ps(out, x); }

  static ACTNN_INLINE Floats masked(Floats x, const uint8_t* bits, int i, int) {
    return _mm256_blendv_ps(_mm256_setzero_ps(), x, bits_as_signs(bits[i / 8]));
  }
};
#endif

struct Avx : VectorAccess {
  template <class T>
  static ACTNN_INLINE auto to(T* out) {
    return [out](int i, __m256 x) { store(out + i, x); };
  }

  static void finish_streaming() { _mm_sfence(); }

  template <class T, class Sink>
  static ACTNN_INLINE void copy(const T* values, Sink sink) {
    ACTNN_UNROLL
    for (int i = 0; i < kGroup; i += 8) sink(i, load(values + i));
  }

  // Gives the largest magnitude, and puts each lane's in `sizes`. As whole numbers they keep a NaN.
  static ACTNN_INLINE float rotate(const float* in, float* out, float* sizes) {
    const __m256 signs[2] = {signs_from(0, 1.0f / kRotated), signs_from(8, 1.0f / kRotated)};
    __m256i largest[kLanes] = {};
    ACTNN_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      __m256 rows[4];
      ACTNN_UNROLL
      for (int b = 0; b < 4; ++b)
        rows[b] = butterflies_within(load(in + b * kBlock + lane * 8) * signs[b % 2]);
      butterflies<1, 2>(rows);
      ACTNN_UNROLL
      for (int b = 0; b < 4; ++b) {
        store(out + b * kBlock + lane * 8, rows[b]);
        largest[lane] = _mm256_max_epu32(largest[lane], (__m256i)((Words)rows[b] & 0x7FFFFFFFu));
      }
    }
    const __m256 each = (__m256)largest_of_each(largest);
    store(sizes, each);
    return reduce(
        each, [](__m256 a, __m256 b) { return (__m256)_mm256_max_epu32((__m256i)a, (__m256i)b); });
  }

  static ACTNN_INLINE void rotate_back(float* values) {
    const __m256 signs[2] = {signs_from(0, 1.0f), signs_from(8, 1.0f)};
    for (int half = 0; half < 2; ++half, values += 2 * kBlock) {
      ACTNN_UNROLL
      for (int at = 0; at < kBlock; at += 8) {
        __m256 rows[2] = {butterflies_within(load(values + at)),
                          butterflies_within(load(values + kBlock + at))};
        butterflies<1, 2>(rows);
        store(values + at, rows[0] * signs[0]), store(values + kBlock + at, rows[1] * signs[1]);
      }
    }
  }

  static ACTNN_INLINE void extremes(const float* x, float& lowest, float& highest) {
    __m256 low = load(x), high = low, nan = _mm256_setzero_ps();
    ACTNN_UNROLL
    for (int i = 0; i < kGroup; i += 32) {
      const __m256 a = load(x + i), b = load(x + i + 8), c = load(x + i + 16), d = load(x + i + 24);
      low = _mm256_min_ps(low, _mm256_min_ps(_mm256_min_ps(a, b), _mm256_min_ps(c, d)));
      high = _mm256_max_ps(high, _mm256_max_ps(_mm256_max_ps(a, b), _mm256_max_ps(c, d)));
      nan = _mm256_or_ps(
          nan, _mm256_or_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q), _mm256_cmp_ps(c, d, _CMP_UNORD_Q)));
    }
    lowest = reduce(low, [](__m256 a, __m256 b) { return _mm256_min_ps(a, b); });
    highest = reduce(high, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); });
    if (_mm256_movemask_ps(nan)) lowest = NAN;
  }

  template <bool Rotate>
  static ACTNN_INLINE void encode(const float* x, float offset, const Lanes& lanes, int bits,
                                  uint32_t* out) {
    // Moves the levels of four floats to the front, as 16-bit numbers.
    const __m256i levels_first =
        _mm256_set1_epi64x(bits < 8 ? 0x0E0D0A0906050201 : 0x0D0C090805040100);
    const auto levels = [&](int b, int lane) {
      const auto of = [&](int one) {
        const __m256 value = load(x + b * kBlock + one * 8);
        const __m256 lifted = (Rotate ? value : value - offset) * lanes.factors[Rotate ? one : 0] +
                              lanes.addends[one];
        return _mm256_shuffle_epi8((__m256i)lifted, levels_first);
      };
      return _mm256_blend_epi32(of(lane), of(lane + 1), 0xCC);
    };
    const auto codes = [&](int b, int lane, Words noise) {
      const __m256i bytes = (__m256i)~noise, zero = _mm256_setzero_si256();
      const __m256i low = _mm256_add_epi16(levels(b, lane), _mm256_unpacklo_epi8(bytes, zero));
      const __m256i high = _mm256_add_epi16(levels(b, lane + 2), _mm256_unpackhi_epi8(bytes, zero));
      return (Words)_mm256_packus_epi16(_mm256_srli_epi16(low, 8), _mm256_srli_epi16(high, 8));
    };
    Words quads[8];
    ACTNN_UNROLL
    for (int b = 0; b < 4; ++b) {
      Words front = noise_of(lanes, 2 * b), back = noise_of(lanes, 2 * b + 1);
      swap_halves(front, back);
      quads[2 * b] = codes(b, 0, front), quads[2 * b + 1] = codes(b, 4, back);
      swap_halves(quads[2 * b], quads[2 * b + 1]);
    }
    with_bits(bits, [&](auto width) {
      constexpr int kBits = decltype(width)::kBits;
      Words words[kBits];
      squeeze<kBits>(quads, words);
      for (int w = 0; w < kBits; ++w) _mm256_storeu_si256((__m256i*)out + w, (__m256i)words[w]);
    });
  }

  template <bool Rotate>
  static ACTNN_INLINE void decode(const uint32_t* in, int bits, const Lanes& lanes, bool dither,
                                  float* out) {
    Words quads[8];
    with_bits(bits, [&](auto width) {
      constexpr int kBits = decltype(width)::kBits;
      Words words[kBits];
      for (int w = 0; w < kBits; ++w) words[w] = (Words)_mm256_loadu_si256((const __m256i*)in + w);
      spread<kBits>(words, quads);
    });
    const __m256i zero = _mm256_setzero_si256();
    const auto write = [&](int b, int lane, __m256i levels) {
      const auto one = [&](int at, __m256i wide) {
        store(out + b * kBlock + at * 8,
              _mm256_cvtepi32_ps(wide) * lanes.factors[Rotate ? at : 0] + lanes.addends[at]);
      };
      one(lane, _mm256_unpacklo_epi16(levels, zero));
      one(lane + 1, _mm256_unpackhi_epi16(levels, zero));
    };
    const auto expand = [&](int b, int lane, Words fractions, Words codes) {
      write(b, lane, _mm256_unpacklo_epi8((__m256i)fractions, (__m256i)codes));
      write(b, lane + 2, _mm256_unpackhi_epi8((__m256i)fractions, (__m256i)codes));
    };
    ACTNN_UNROLL
    for (int b = 0; b < 4; ++b) {
      Words front = fractions_of<Rotate>(noise_of(lanes, 2 * b), dither);
      Words back = fractions_of<Rotate>(noise_of(lanes, 2 * b + 1), dither);
      swap_halves(front, back), swap_halves(quads[2 * b], quads[2 * b + 1]);
      expand(b, 0, front, quads[2 * b]), expand(b, 4, back, quads[2 * b + 1]);
    }
  }

  static ACTNN_INLINE void compare(const float* x, float low, float high, uint8_t* bits) {
    ACTNN_UNROLL
    for (int i = 0; i < kGroup; i += 8)
      bits[i / 8] = _mm256_movemask_ps(
          _mm256_and_ps(_mm256_cmp_ps(load(x + i), _mm256_set1_ps(low), _CMP_NLE_UQ),
                        _mm256_cmp_ps(load(x + i), _mm256_set1_ps(high), _CMP_NGE_UQ)));
  }

  template <class T>
  static ACTNN_INLINE void rectify(const float* x, bool keep_negative_zero, T* out) {
    const __m256 zero = _mm256_setzero_ps();
    ACTNN_UNROLL
    for (int i = 0; i < kGroup; i += 8) {
      const __m256 v = load(x + i);
      const __m256 kept = _mm256_and_ps(v, _mm256_cmp_ps(v, zero, _CMP_NLE_UQ));
      store(out + i, keep_negative_zero ? _mm256_max_ps(zero, v) : kept);
    }
  }

  template <class T>
  static ACTNN_INLINE void select(const float* x, const uint8_t* bits, float on, float off,
                                  T* out) {
    ACTNN_UNROLL
    for (int i = 0; i < kGroup; i += 8) {
      const __m256 set = bits_as_signs(bits[i / 8]);
      const __m256 factor = _mm256_blendv_ps(_mm256_set1_ps(off), _mm256_set1_ps(on), set);
      const __m256 live = _mm256_cmp_ps(factor, _mm256_setzero_ps(), _CMP_NEQ_UQ);
      store(out + i, _mm256_and_ps(load(x + i) * factor, live));
    }
  }
};

}  // namespace

#ifdef __AVX512F__
const Kernels kAvx512Kernels = kernels_for<Avx>();
#else
const Kernels kAvx2Kernels = kernels_for<Avx>();
#endif
