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

// The noise of 32 elements, in the order in which two rounds of packus leave their codes.
ACTNN_INLINE __m256i noise_of(uint32_t key, int first_quad) {
  Words x = (Words{0, 2, 4, 6, 1, 3, 5, 7} + uint32_t(first_quad)) * kGolden + key;
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 13)) * kMixSecond;
  return (__m256i)(x ^ (x >> 16));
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

  template <bool Packing, class Sink>
  static ACTNN_INLINE void rotate(const float* in, const float* signs, Sink sink) {
    for (int block = 0; block < kGroup; block += kBlock) {
      __m256 rows[8];
      ACTNN_UNROLL
      for (int row = 0; row < 8; ++row) {
        const __m256 x = load(in + block + row * 8);
        rows[row] = butterflies_within(Packing ? x * load(signs + row * 8) : x);
      }
      butterflies(rows);
      ACTNN_UNROLL
      for (int row = 0; row < 8; ++row)
        sink(block + row * 8, Packing ? rows[row] : rows[row] * load(signs + row * 8));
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

  static ACTNN_INLINE void encode(const float* x, Encoder e, uint32_t key, int bits,
                                  uint32_t* out) {
    const auto level = [&](int i) {
      return _mm256_cvtps_epi32((load(x + i) - e.offset) * e.gain + e.fine);
    };
    const auto codes = [&](int i) {
      const __m256i noise = noise_of(key, i / 4), zero = _mm256_setzero_si256();
      const __m256i low = _mm256_add_epi16(_mm256_packus_epi32(level(i), level(i + 8)),
                                           _mm256_unpacklo_epi8(noise, zero));
      const __m256i high = _mm256_add_epi16(_mm256_packus_epi32(level(i + 16), level(i + 24)),
                                            _mm256_unpackhi_epi8(noise, zero));
      return _mm256_packus_epi16(_mm256_srli_epi16(low, 8), _mm256_srli_epi16(high, 8));
    };
    Words quads[8];
    ACTNN_UNROLL
    for (int block = 0; block < 4; ++block) {
      const __m256i front = codes(block * kBlock), back = codes(block * kBlock + 32);
      quads[2 * block] = (Words)_mm256_permute2x128_si256(front, back, 0x20);
      quads[2 * block + 1] = (Words)_mm256_permute2x128_si256(front, back, 0x31);
    }
    with_bits(bits, [&](auto width) {
      constexpr int kBits = decltype(width)::kBits;
      Words words[kBits];
      squeeze<kBits>(quads, words);
      for (int w = 0; w < kBits; ++w) _mm256_storeu_si256((__m256i*)out + w, (__m256i)words[w]);
    });
  }

  template <class Sink>
  static ACTNN_INLINE void decode(const uint32_t* in, int bits, Decoder d, bool dither,
                                  uint32_t key, Sink sink) {
    Words quads[8];
    with_bits(bits, [&](auto width) {
      constexpr int kBits = decltype(width)::kBits;
      Words words[kBits];
      for (int w = 0; w < kBits; ++w) words[w] = (Words)_mm256_loadu_si256((const __m256i*)in + w);
      spread<kBits>(words, quads);
    });
    const __m256i zero = _mm256_setzero_si256();
    const auto write = [&](int i, __m256i levels) {
      sink(i, _mm256_cvtepi32_ps(_mm256_unpacklo_epi16(levels, zero)) * d.unit + d.base);
      sink(i + 8, _mm256_cvtepi32_ps(_mm256_unpackhi_epi16(levels, zero)) * d.unit + d.base);
    };
    const auto expand = [&](int i, __m256i codes) {
      const __m256i fraction = dither ? ~noise_of(key, i / 4) : zero;
      write(i, _mm256_unpacklo_epi8(fraction, codes));
      write(i + 16, _mm256_unpackhi_epi8(fraction, codes));
    };
    ACTNN_UNROLL
    for (int block = 0; block < 4; ++block) {
      const __m256i even = (__m256i)quads[2 * block], odd = (__m256i)quads[2 * block + 1];
      expand(block * kBlock, _mm256_permute2x128_si256(even, odd, 0x20));
      expand(block * kBlock + 32, _mm256_permute2x128_si256(even, odd, 0x31));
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
