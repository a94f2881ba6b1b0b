#include "group.cuh"

namespace {

struct PackJob {
  DeviceFormat format;
  const void* values;
  uint64_t seed;
  const uint64_t* salt;
  uint8_t* payload;
};

ACTNN_DEVICE Range group_range(const Share& x) {
  float low = x[0][0], high = low;
  ACTNN_EACH(block, i) low = min_or_nan(low, x[block][i]), high = max_or_nan(high, x[block][i]);
  ACTNN_UNROLL
  for (int reach = 1; reach < kLanes; reach *= 2) {
    low = min_or_nan(low, __shfl_xor_sync(kWholeWarp, low, reach));
    high = max_or_nan(high, __shfl_xor_sync(kWholeWarp, high, reach));
  }
  return range_of(low, high);
}

// Four codes, a byte each. Levels and noise are added as pairs of 16-bit numbers.
ACTNN_DEVICE uint32_t encode_quad(const float* x, Encoder e, uint32_t noise) {
  uint32_t level[4];
  ACTNN_UNROLL
  for (int i = 0; i < 4; ++i)
    level[i] = bit_cast<uint32_t>((x[i] - e.offset) * e.gain + e.fine + kRounder);
  const uint32_t even = __byte_perm(level[0], level[2], 0x5410) + (noise & 0x00FF00FFu);
  const uint32_t odd = __byte_perm(level[1], level[3], 0x5410) + __byte_perm(noise, 0, 0x4341);
  return __byte_perm(even, odd, 0x7351);
}

template <class T>
ACTNN_DEVICE void pack(const PackJob& job) {
  const DeviceFormat& format = job.format;
  const T* values = static_cast<const T*>(job.values);
  const uint64_t seed = job.seed + (job.salt ? *job.salt : 0);
  const int64_t groups = ceil_div(format.count, kGroup);
  uint16_t* spans = reinterpret_cast<uint16_t*>(job.payload + format.at.spans);
  if (!ACTNN_USUALLY(thread_index() != 0)) {
    uint64_t* stored_seed = reinterpret_cast<uint64_t*>(job.payload + format.at.seed);
    for (uint16_t* pad = spans + groups; pad < reinterpret_cast<uint16_t*>(stored_seed); ++pad)
      *pad = 0;
    *stored_seed = seed;
  }
  for_each_group(groups, [&](int64_t group, int lane, bool stores) {
    const int64_t first = group * kGroup + lane * 8;
    Share x;
    if (ACTNN_USUALLY((group + 1) * kGroup <= format.count && is_aligned(values, 16))) {
      ACTNN_UNROLL
      for (int block = 0; block < 4; ++block) load_wide(values + first + block * kBlock, x[block]);
    } else {
      ACTNN_UNROLL
      for (int block = 0; block < 4; ++block)
        load_narrow(values, first + block * kBlock, format.count, x[block]);
    }
    format.outer.apply<true>(x, first, format.count - 1);
    format.inner.apply<true>(x, first, format.count - 1);
    if (format.rotate) flip_signs(x, seed, lane, 1.0f / kBlock), hadamard(x, lane);

    const Range range = group_range(x);
    if (!stores) return;
    if (lane == 0) {
      reinterpret_cast<float*>(job.payload + format.at.offsets)[group] = range.offset;
      spans[group] = range.span;
    }
    const uint32_t key = group_key(seed, group);
    const Place place = format.place(group);
    const Encoder encoder = encoder_of(range, place.bits, key);
    if (!ACTNN_USUALLY(encoder.boost == 1)) ACTNN_EACH(block, i) x[block][i] *= encoder.boost;
    uint32_t quads[8] = {};
    if (ACTNN_USUALLY(range.span != 0)) {
      ACTNN_UNROLL
      for (int q = 0; q < 8; ++q)
        quads[q] = encode_quad(x[q / 2] + q % 2 * 4, encoder, quad_noise(key, quad_index(lane, q)));
    }
    with_bits(place.bits, [&](auto width) {
      store_lane<decltype(width)::value>(quads, reinterpret_cast<uint32_t*>(job.payload), place.row,
                                         lane);
    });
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const PackJob job) {
  pack<T>(job);
}

}  // namespace

int actnn_pack(const actnn_launch* launch, const actnn_format* format, const void* values,
               uint64_t seed, const uint64_t* salt, uint8_t* payload, int64_t bytes) {
  int status = check_payload(*format, payload, bytes, 0, format->count);
  if (status != ACTNN_OK) return status;
  with_dtype(format->dtype, [&](auto t) {
    status = start(launch, pack_kernel<decltype(t)>, ceil_div(format->count, kGroup) * kLanes,
                   PackJob{DeviceFormat(*format), values, seed, salt, payload});
  });
  return status;
}
