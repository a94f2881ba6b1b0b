// The CPU kernels, written once over the steps that an instruction set `Isa` provides. A group
// goes through all steps while it lies in the first-level cache, so memory is passed over once.
// Steps hand their results to a sink, sink(index, values), so that the last can fill the output.
#pragma once

#include "../arguments.h"
#include "kernels.h"
#include "sums.h"

namespace {

// The shifts and factors of a group: element i has those at i * step, and step is 0 or 1.
struct Terms {
  const float *shifts, *factors;
  int step;
};

// Walks along one axis, a group at a time.
class AxisWalk {
 public:
  AxisWalk(const actnn_axis& axis, int64_t first)
      : axis_(axis), at_(first, axis.table ? axis.inner : 1, axis.table ? axis.channels : 1) {}

  // Null shifts if the axis is not used.
  ACTNN_INLINE Terms next() {
    if (!axis_.table) return {};
    const float* shift = axis_.table + at_.channel;
    if (axis_.inner == 1 && at_.channel + kGroup <= axis_.channels) {
      advance(kGroup);
      return {shift, shift + axis_.channels, 1};
    }
    if (at_.within + kGroup <= axis_.inner) {
      fill(0, 8);
      advance(kGroup);
      return {shifts_, factors_, 0};
    }
    for (int done = 0, run; done < kGroup; done += run) {
      const int64_t left =
          axis_.inner == 1 ? axis_.channels - at_.channel : axis_.inner - at_.within;
      run = int(least(kGroup - done, left));
      fill(done, run);
      advance(run);
    }
    return {shifts_, factors_, 1};
  }

 private:
  ACTNN_INLINE void fill(int first, int count) {
    const float *shift = axis_.table + at_.channel, *factor = shift + axis_.channels;
    if (axis_.inner == 1) {
      memcpy(shifts_ + first, shift, count * sizeof(float));
      memcpy(factors_ + first, factor, count * sizeof(float));
      return;
    }
    const float one_shift = *shift, one_factor = *factor;
    for (int i = first; i < first + count; i += 8)  // whole vectors, into the spare room at the end
      for (int k = 0; k < 8; ++k) shifts_[i + k] = one_shift, factors_[i + k] = one_factor;
  }

  ACTNN_INLINE void advance(int count) {
    if (axis_.inner == 1)
      at_.channel += count;
    else if ((at_.within += count) == axis_.inner)
      at_.within = 0, ++at_.channel;
    if (at_.channel == axis_.channels) at_.channel = 0;
  }

  const actnn_axis axis_;
  Cursor at_;
  alignas(32) float shifts_[kGroup + 8], factors_[kGroup + 8];
};

// Applies the terms, if there are any, on the way to `sink`.
template <class Isa, bool Packing, class Sink>
ACTNN_INLINE auto through(Terms terms, Sink sink) {
  return [=](int i, auto x) {
    const int at = i * terms.step;
    if (terms.shifts)
      x = affine<Packing>(x, Isa::read(terms.shifts + at), Isa::read(terms.factors + at));
    sink(i, x);
  };
}

struct alignas(32) Signs {
  float factors[kBlock];

  Signs(uint64_t seed, float magnitude) {
    for (int i = 0; i < kBlock; ++i)
      factors[i] = rotation_signs(seed, i / 32) >> i % 32 & 1 ? -magnitude : magnitude;
  }
};

inline const float* multiply(const float* in, float factor, float* out) {
  for (int i = 0; i < kGroup; ++i) out[i] = in[i] * factor;
  return out;
}

template <class Isa, class T>
ACTNN_INLINE const float* widen_group(const T* values, int count, float* buffer) {
  T padded[kGroup];
  if (count < kGroup) {
    memset(padded, 0, sizeof padded);
    memcpy(padded, values, count * sizeof(T));
  } else if constexpr (std::is_same_v<T, float>) {
    return values;
  }
  Isa::copy(count < kGroup ? padded : values, Isa::to(buffer));
  return buffer;
}

// A whole group's worth of mask bytes, copied to `spare` if the mask does not have them as such.
ACTNN_INLINE const uint8_t* group_bits(const uint8_t* mask, int64_t start, int count,
                                       uint8_t* spare) {
  if (count == kGroup && start % 8 == 0) return mask + start / 8;
  for (int i = 0; i < count; i += 8)
    spare[i / 8] = uint8_t(mask_bits(mask, start + i, int(least(8, count - i))));
  return spare;
}

// Calls `write` with room for a whole group, of which the first `count` elements reach `out`.
template <class T, class Write>
ACTNN_INLINE void write_group(T* out, int count, Write write) {
  T padded[kGroup];
  write(count < kGroup ? padded : out);
  if (count < kGroup) memcpy(out, padded, count * sizeof(T));
}

// A group's range, hash and division are one long chain of dependent steps. Encoding runs two
// groups behind, so that the processor has vector work while it waits for that chain.
template <class Isa, class T>
__attribute__((flatten)) void pack_groups(const PackJob job, int64_t first, int64_t end) {
  const actnn_format& format = job.format;
  const Sections at = sections_of(format.count, format.bits);
  AxisWalk outer(format.axes[0], first * kGroup), inner(format.axes[1], first * kGroup);
  const Signs signs(job.seed, 1.0f / kBlock);
  const bool has_axes = format.axes[0].table || format.axes[1].table;
  const T* values = static_cast<const T*>(job.values);
  struct alignas(64) Stage {
    float buffer[kGroup];
    const float* x;
    float low, high;
    uint32_t key;
    Place place;
    Encoder encoder;
  } stages[4];
  const auto measure = [&](int64_t group, Stage& stage) {
    const int count = int(least(kGroup, format.count - group * kGroup));
    float* buffer = stage.buffer;
    const float* x = widen_group<Isa>(values + group * kGroup, count, buffer);
    if (has_axes) {
      const auto sink = through<Isa, true>(inner.next(), Isa::to(buffer));
      Isa::copy(x, through<Isa, true>(outer.next(), sink));
      x = buffer;
    }
    for (int i = count; i < kGroup; ++i) buffer[i] = buffer[count - 1];
    if (format.rotate) Isa::template rotate<true>(x, signs.factors, Isa::to(buffer)), x = buffer;
    Isa::extremes(stage.x = x, stage.low, stage.high);
  };
  const auto choose_grid = [&](int64_t group, Stage& stage) {
    const Range range = range_of(stage.low, stage.high);
    reinterpret_cast<float*>(job.payload + at.offsets)[group] = range.offset;
    reinterpret_cast<uint16_t*>(job.payload + at.spans)[group] = range.span;
    stage.key = group_key(job.seed, group);
    stage.place = place_of(format.starts, format.count, format.bits, group);
    stage.encoder = encoder_of(range, stage.place.bits, stage.key);
  };
  const auto encode = [&](int64_t group, Stage& stage) {
    uint32_t* words = reinterpret_cast<uint32_t*>(job.payload) + stage.place.row * kLanes;
    if (stage.encoder.gain == 0) return void(memset(words, 0, stage.place.bits * kGroup / 8));
    if (stage.encoder.boost != 1) stage.x = multiply(stage.x, stage.encoder.boost, stage.buffer);
    // The hardware prefetcher idles during this step, so it asks for a later group itself.
    const uintptr_t upcoming = uintptr_t(values) + (group + 6) * kGroup * sizeof(T);
    Isa::template encode<T>(stage.x, stage.encoder, stage.key, stage.place.bits, words, upcoming);
  };
  for (int64_t group = first; group < end + 2; ++group) {
    if (group < end) measure(group, stages[group & 3]);
    if (group > first && group <= end) choose_grid(group - 1, stages[(group - 1) & 3]);
    if (group > first + 1) encode(group - 2, stages[(group - 2) & 3]);
  }
}

// Grids are worked out for a batch of groups at a time, where their chains overlap each other.
constexpr int kBatch = 8;
// An output too large to stay in the caches is better written past them.
constexpr int64_t kStreamedBytes = 32 << 20;

template <class Isa, class T>
__attribute__((flatten)) void unpack_groups(const UnpackJob job, int64_t first, int64_t end) {
  const actnn_format& format = job.format;
  const Sections at = sections_of(format.count, format.bits);
  const uint64_t seed = *reinterpret_cast<const uint64_t*>(job.payload + at.seed);
  const int64_t skipped = job.start / kGroup;
  first += skipped, end += skipped;
  AxisWalk outer(format.axes[0], first * kGroup), inner(format.axes[1], first * kGroup);
  const Signs signs(seed, 1.0f);
  const bool has_steps_after = format.axes[0].table || format.axes[1].table || job.add || job.mask;
  const bool streams = !job.add && (job.stop - job.start) * int64_t(sizeof(T)) >= kStreamedBytes &&
                       is_aligned(job.out, 64);
  alignas(32) float x[kGroup], widened[kGroup];
  uint8_t spare[kGroup / 8] = {};
  for (; first < end; first += kBatch) {
    const int batch = int(least(kBatch, end - first));
    uint32_t keys[kBatch];
    Decoder decoders[kBatch];
    Place places[kBatch];
    for (int g = 0; g < batch; ++g) {
      const Range range = {reinterpret_cast<const float*>(job.payload + at.offsets)[first + g],
                           reinterpret_cast<const uint16_t*>(job.payload + at.spans)[first + g]};
      keys[g] = group_key(seed, first + g);
      places[g] = place_of(format.starts, format.count, format.bits, first + g);
      decoders[g] = decoder_of(range, places[g].bits, format.dither, keys[g]);
    }
    for (int g = 0; g < batch; ++g) {
      const int64_t group = first + g;
      const int count = int(least(kGroup, job.stop - group * kGroup));
      const Decoder& d = decoders[g];
      const int width = places[g].bits;
      const auto* words = reinterpret_cast<const uint32_t*>(job.payload) + places[g].row * kLanes;
      T* out = static_cast<T*>(job.out) + (group - skipped) * kGroup;
      const bool ends_early = !has_steps_after && count == kGroup;
      const float reach = fabsf(d.base) + d.unit * float(256 << width);
      if (ends_early && !format.rotate && d.boost == 1 && reach < kLargest<T>) {
        streams ? Isa::decode(words, width, d, format.dither, keys[g], Isa::streamed_to(out))
                : Isa::decode(words, width, d, format.dither, keys[g], Isa::to(out));
        continue;
      }
      Isa::decode(words, width, d, format.dither, keys[g], Isa::to(x));
      if (d.boost != 1) multiply(x, 1 / d.boost, x);
      if (format.rotate && !ends_early) Isa::template rotate<false>(x, signs.factors, Isa::to(x));
      const Terms outer_terms = outer.next(), inner_terms = inner.next();
      const float* earlier = job.add ? widen_group<Isa>(out, count, widened) : nullptr;
      const uint8_t* bits = job.mask ? group_bits(job.mask, group * kGroup, count, spare) : nullptr;
      const auto finish = [&](auto sink) {
        const auto finite = Isa::clamped(kLargest<T>, sink);
        if (format.rotate && ends_early)
          return Isa::template rotate<false>(x, signs.factors, finite);
        const auto combine = [=](int i, auto y) {
          if (earlier) y = y + Isa::read(earlier + i);
          finite(i, bits ? Isa::masked(y, bits, i) : y);
        };
        Isa::copy(x, through<Isa, false>(inner_terms, through<Isa, false>(outer_terms, combine)));
      };
      if (streams && count == kGroup)
        finish(Isa::streamed_to(out));
      else
        write_group(out, count, [&](T* room) { finish(Isa::to(room)); });
    }
  }
  if (streams) Isa::finish_streaming();
}

template <class Isa, class T>
void pack_mask_groups(const PackMaskJob& job, int64_t first, int64_t end) {
  alignas(32) float buffer[kGroup];
  for (int64_t group = first; group < end; ++group) {
    const int count = int(least(kGroup, job.count - group * kGroup));
    const T* values = static_cast<const T*>(job.values) + group * kGroup;
    const float* x = widen_group<Isa>(values, count, buffer);
    uint8_t bits[kGroup / 8];
    Isa::compare(x, job.low, job.high, bits);
    if (count % 8) bits[count / 8] &= (1 << count % 8) - 1;
    memcpy(job.mask + group * sizeof bits, bits, ceil_div(count, 8));
    if (job.relu)
      write_group(static_cast<T*>(job.relu) + group * kGroup, count,
                  [&](T* out) { Isa::rectify(x, job.keep_negative_zero, out); });
  }
}

template <class Isa, class T>
void apply_mask_groups(const ApplyMaskJob& job, int64_t first, int64_t end) {
  alignas(32) float buffer[kGroup];
  for (int64_t group = first; group < end; ++group) {
    const int count = int(least(kGroup, job.count - group * kGroup));
    const T* values = static_cast<const T*>(job.values) + group * kGroup;
    const float* x = widen_group<Isa>(values, count, buffer);
    uint8_t spare[kGroup / 8] = {};
    const uint8_t* bits = group_bits(job.mask, job.start + group * kGroup, count, spare);
    write_group(static_cast<T*>(job.out) + group * kGroup, count,
                [&](T* out) { Isa::select(x, bits, job.on, job.off, out); });
  }
}

template <class Isa>
constexpr Kernels kernels_for() {
  return {
      [](const PackJob& job, int64_t first, int64_t end) {
        with_dtype(job.format.dtype,
                   [&](auto t) { pack_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const UnpackJob& job, int64_t first, int64_t end) {
        with_dtype(job.format.dtype,
                   [&](auto t) { unpack_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const PackMaskJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype, [&](auto t) { pack_mask_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const ApplyMaskJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype,
                   [&](auto t) { apply_mask_groups<Isa, decltype(t)>(job, first, end); });
      },
      [](const ScalesJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype, [&](auto t) { scale_rows<decltype(t)>(job, first, end); });
      },
      [](const ScalesJob& job, int64_t first, int64_t end) {
        with_dtype(job.dtype, [&](auto t) { scale_columns<decltype(t)>(job, first, end); });
      },
  };
}

}  // namespace
