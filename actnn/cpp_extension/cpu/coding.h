// Packs and unpacks the groups of one tile.
#pragma once

#include "groups.h"
#include "kernels.h"

// Left as a loop, which a compiler turns into one vector.
#define ACTNN_EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < kLanes; ++lane)

namespace {

// A group's range, hash and division are one long chain of dependent steps. They are worked out
// for a batch of groups at a time, where the chains overlap each other.
constexpr int kBatch = 8;

// How each lane of a group is encoded or decoded: x * factor + addend.
struct Lanes {
  alignas(32) uint32_t keys[kLanes];
  alignas(32) float factors[kLanes], addends[kLanes];

  ACTNN_INLINE void fill_keys(uint64_t seed, int64_t group) {
    const uint32_t first = uint32_t(group) * kLanes;
    ACTNN_EACH_LANE keys[lane] = lane_key(seed, first + lane);
  }
};

inline const float* multiply_group(const float* in, float factor, float* out) {
  for (int i = 0; i < kGroup; ++i) out[i] = in[i] * factor;
  return out;
}

// Where the parts of one payload lie.
struct Payload {
  uint32_t* words;
  uint32_t* offsets;  // the bits of floats, or the lanes' drops
  uint16_t* spans;
  uint64_t* seed;
  const int64_t* starts;

  Payload(const Step& step, char* const* tensors) {
    char* bytes = tensors[step.slot] + step.at;
    const Sections at = sections_of(step.count, step.bits);
    words = reinterpret_cast<uint32_t*>(bytes);
    offsets = reinterpret_cast<uint32_t*>(bytes + at.offsets);
    spans = reinterpret_cast<uint16_t*>(bytes + at.spans);
    seed = reinterpret_cast<uint64_t*>(bytes + at.seed);
    starts = step.starts_slot < 0 ? nullptr : reinterpret_cast<int64_t*>(tensors[step.starts_slot]);
  }
};

// `between` is called before each group's arithmetic, during which memory would idle.
template <class Isa, bool Rotate, class Between>
__attribute__((flatten)) void pack_tile(const Step& step, const Payload to, uint64_t seed,
                                        const float* values, int64_t start, int64_t end,
                                        Between between) {
  alignas(32) float buffers[kBatch][kGroup];
  for (; start < end; start += kBatch * kGroup, values += kBatch * kGroup) {
    const int batch = int(least(kBatch, ceil_div(end - start, kGroup)));
    const int64_t first = start / kGroup;
    const float* x[kBatch];
    float low[kBatch], half[kBatch], sizes[kBatch][kLanes] = {};
    for (int g = 0; g < batch; ++g) {
      between();
      x[g] = values + g * kGroup;
      if (const int64_t count = end - start - g * kGroup; count < kGroup) {
        for (int i = 0; i < kGroup; ++i) buffers[g][i] = x[g][least(i, count - 1)];
        x[g] = buffers[g];
      }
      if constexpr (Rotate) {
        half[g] = Isa::rotate(x[g], buffers[g], sizes[g]), x[g] = buffers[g], low[g] = 0;
      } else {
        float high;
        Isa::extremes(x[g], low[g], high), half[g] = half_range(low[g], high);
      }
    }
    Place places[kBatch];
    Lanes lanes[kBatch];
    for (int g = 0; g < batch; ++g) {
      const uint32_t span = to.spans[first + g] = uint16_t(span_of(half[g]));
      const uint32_t offset = span == kNotFinite ? 0x7FC00000u : bit_cast<uint32_t>(low[g] + 0.0f);
      float size = span_value(span);
      if (!ACTNN_USUALLY(is_ordinary(span))) {
        const float boost = boost_of(span);
        const bool is_kept = has_grid(span);
        size = is_kept ? size * boost : 1.0f, low[g] = is_kept ? low[g] * boost : 0.0f;
        for (float& own : sizes[g]) own = is_kept ? own * boost : 1.0f;
        for (int i = 0; i < kGroup; ++i) buffers[g][i] = is_kept ? x[g][i] * boost : 0.0f;
        x[g] = buffers[g];
      }
      places[g] = place_of(to.starts, step.count, step.bits, first + g);
      const Levels levels = kLevels[places[g].bits];
      lanes[g].fill_keys(seed, first + g);
      uint32_t drops = 0;
      ACTNN_EACH_LANE {
        const uint32_t drop = Rotate ? drop_of(size, sizes[g][lane]) : 0;
        const Encoder e = encoder_of<Rotate>(size, drop, levels, lanes[g].keys[lane]);
        lanes[g].factors[lane] = e.gain, lanes[g].addends[lane] = e.lift;
        drops |= drop << 4 * lane;
      }
      to.offsets[first + g] = Rotate ? drops : offset;
    }
    for (int g = 0; g < batch; ++g) {
      between();
      Isa::template encode<Rotate>(x[g], low[g], lanes[g], places[g].bits,
                                   to.words + places[g].row * kLanes);
    }
  }
}

template <class Isa, bool Rotate, class Between>
__attribute__((flatten)) void unpack_tile(const Step& step, const Payload from, uint64_t seed,
                                          float* out, int64_t start, int64_t end, Between between) {
  const bool dither = step.dither;
  for (; start < end; start += kBatch * kGroup) {
    const int batch = int(least(kBatch, ceil_div(end - start, kGroup)));
    const int64_t first = start / kGroup;
    Place places[kBatch];
    Lanes lanes[kBatch];
    for (int g = 0; g < batch; ++g) {
      const uint32_t span = from.spans[first + g], word = from.offsets[first + g];
      const float boost = boost_of(span), half = span_value(span) * boost;
      places[g] = place_of(from.starts, step.count, step.bits, first + g);
      const Levels levels = kLevels[places[g].bits];
      Lanes& own = lanes[g];
      own.fill_keys(seed, first + g);
      const auto fill = [&](auto decoder) {
        ACTNN_EACH_LANE {
          const Decoder d = decoder(lane);
          own.factors[lane] = d.unit, own.addends[lane] = d.base;
        }
      };
      const float offset = Rotate ? 0.0f : bit_cast<float>(word);
      if (!has_grid(span))
        fill([&](int) { return constant_decoder<Rotate>(span, offset); });
      else if (Rotate)
        fill([&](int lane) { return rotated_decoder(half, word >> 4 * lane & 15, levels); });
      else if (dither)
        fill([&](int i) { return plain_decoder(half, offset * boost, levels, true, own.keys[i]); });
      else
        fill([&](int) { return plain_decoder(half, offset * boost, levels, false, 0); });
    }
    for (int g = 0; g < batch; ++g, out += kGroup) {
      between();
      Isa::template decode<Rotate>(from.words + places[g].row * kLanes, places[g].bits, lanes[g],
                                   dither, out);
      const float boost = boost_of(from.spans[first + g]);
      if (boost != 1) multiply_group(out, 1 / boost, out);
      if constexpr (Rotate) Isa::rotate_back(out);
    }
  }
}

}  // namespace
