// Runs a program a tile at a time. A tile goes through all steps while it lies in the cache, so
// memory is passed over once.
#pragma once

#include "coding.h"
#include "kernels.h"

namespace {

// In the order of OPS in codec/programs/terms.py.
enum Op {
  kNumber,
  kDense,
  kVector,
  kPosition,
  kCodes,
  kMasked,
  kRowSum,
  kStore,
  kTable,
  kPack,
#define ACTNN_NAME(name, operands) k_##name,
  ACTNN_FUNCTIONS(ACTNN_NAME)
#undef ACTNN_NAME
};

// An output too large to stay in the caches is better written past them.
constexpr int64_t kStreamedBytes = 32 << 20;
constexpr int kMostAhead = 4, kLine = 64;

template <class Isa>
class Interpreter {
 public:
  explicit Interpreter(const ProgramJob& job)
      : program_(*job.program),
        steps_(reinterpret_cast<const Step*>(job.program + 1)),
        tensors_(reinterpret_cast<char* const*>(job.call + 1)),
        states_(job.states),
        registers_(job.registers) {
    for (int j = 0; j < program_.steps; ++j) {
      const Step& step = steps_[j];
      if (step.op == kDense && aheads_ < kMostAhead)
        ahead_[aheads_++] = {uint64_t(tensors_[step.slot]) + step.at,
                             step.dtype == kFloat32 ? 4 : 2};
      pauses_ += step.op == kPack ? 2 : step.op == kCodes;
      if (step.op != kCodes && step.op != kPack) continue;
      const uint64_t* salt = job.call->salt;
      states_[j].seed =
          step.op == kCodes ? *Payload(step, tensors_).seed : job.call->seed + (salt ? *salt : 0);
    }
  }

  void run(int64_t first_tile, int64_t end_tile) {
    for (int64_t tile = first_tile; tile < end_tile; ++tile) {
      start_ = program_.first + tile * program_.tile;
      end_ = least(start_ + program_.tile, program_.stop), fetched_ = end_;
      for (int j = 0; j < program_.steps; ++j)
        if (start_ < steps_[j].until) carry_out(steps_[j], states_[j]);
    }
    Isa::finish_streaming();
  }

 private:
  void carry_out(const Step& step, StepState& state) {
    float* out = registers_ + step.room * (program_.tile + kSpareFloats);
    state.values = out;
    switch (step.op) {
      case kNumber:
        return void(state.values = &step.number);
      case kDense:
        return with_dtype(step.dtype,
                          [&](auto t) { state.values = dense<decltype(t)>(step, out); });
      case kVector:
        return with_dtype(step.dtype, [&](auto t) { vector<decltype(t)>(step, out); });
      case kPosition:
        return for_each_row(step.channels, [&](int at, int64_t column, int count) {
          for (int i = 0; i < count; ++i) out[at + i] = float(int(column) + i);
        });
      case kCodes:
        return unpack(step, state, out);
      case kMasked:
        return masked(step, out);
      case kRowSum:
        for (int64_t at = 0; at < end_ - start_; at += step.inner)
          *out++ = sum_of(operand(step, 0) + at, operand(step, 1, at), step.inner);
        return;
      case kStore:
        return with_dtype(step.dtype, [&](auto t) { store<decltype(t)>(step); });
      case kTable:
        return with_dtype(step.dtype, [&](auto t) { table<decltype(t)>(step); });
      case kPack:
        return pack(step, state);
#define ACTNN_CASE(name, operands) \
  case k_##name:                   \
    return function<operands>(step, out, [](auto... x) { return VectorFunctions::name(x...); });
        ACTNN_FUNCTIONS(ACTNN_CASE)
#undef ACTNN_CASE
    }
  }

  const float* operand(const Step& step, int nth, int64_t at = 0) const {
    return step.operands[nth] < 0 ? nullptr : states_[step.operands[nth]].values + at;
  }

  template <class T>
  T* tensor(const Step& step, int64_t index = 0) const {
    return reinterpret_cast<T*>(tensors_[step.slot] + (step.at + index * int64_t(sizeof(T))));
  }

  int count() const { return int(end_ - start_); }
  int runs(int64_t inner) const { return int((end_ - 1) / inner - start_ / inner + 1); }

  // Calls body(at, column, count) for each piece of a row that the tile has.
  template <class Body>
  ACTNN_INLINE void for_each_row(int64_t width, Body body) const {
    int64_t column = start_ % width;
    for (int at = 0, size; at < count(); at += size, column = 0)
      body(at, column, size = int(least(width - column, count() - at)));
  }

  // The hardware prefetcher idles during arithmetic, so that asks for the next tile, bit by bit.
  ACTNN_INLINE void prefetch() {
    const int64_t share = pauses_ > 2 ? kGroup / 4 : kGroup / pauses_;
    if (fetched_ >= end_ + program_.tile) return;
    for (int k = 0; k < aheads_; ++k)
      for (int64_t byte = 0; byte < share * ahead_[k].size; byte += kLine)
        __builtin_prefetch(
            reinterpret_cast<void*>(ahead_[k].address + fetched_ * ahead_[k].size + byte));
    fetched_ += share;
  }

  struct Pause {
    Interpreter* of;
    ACTNN_INLINE void operator()() const { of->prefetch(); }
  };

  template <class T>
  static ACTNN_INLINE void widen(const T* in, int count, float* out) {
    int at = 0;
    for (; at + kWidth <= count; at += kWidth) write_vector(out + at, Isa::read_vector(in + at));
    for (; at < count; ++at) out[at] = to_float(in[at]);
  }

  template <class T>
  const float* dense(const Step& step, float* out) const {
    const T* in = tensor<T>(step, start_);
    if constexpr (sizeof(T) == sizeof(float))
      if (end_ + kSpareFloats <= program_.stop) return in;
    return widen(in, count(), out), out;
  }

  template <class T>
  void vector(const Step& step, float* out) const {
    const T* in = tensor<T>(step);
    if (step.inner == 1)
      return for_each_row(step.channels, [&](int at, int64_t column, int size) {
        widen(in + column, size, out + at);
      });
    Cursor at(start_, step.inner, step.channels);
    for (int i = 0, size = step.run == 1 ? count() : runs(step.inner); i < size; ++i) {
      out[i] = to_float(in[at.channel]);
      at.next(step.run == 1 ? step.inner : 1, step.channels);
    }
  }

  void unpack(const Step& step, const StepState& state, float* out) {
    const auto tile = step.rotate ? unpack_tile<Isa, true, Pause> : unpack_tile<Isa, false, Pause>;
    tile(step, Payload(step, tensors_), state.seed, out, start_, end_, Pause{this});
  }

  void pack(const Step& step, const StepState& state) {
    const Payload to(step, tensors_);
    if (start_ == 0) {
      for (uint16_t* pad = to.spans + ceil_div(step.count, kGroup);
           pad < reinterpret_cast<uint16_t*>(to.seed); ++pad)
        *pad = 0;
      *to.seed = state.seed;
    }
    const auto tile = step.rotate ? pack_tile<Isa, true, Pause> : pack_tile<Isa, false, Pause>;
    tile(step, to, state.seed, operand(step, 0), start_, end_, Pause{this});
  }

  void masked(const Step& step, float* out) const {
    const uint8_t* bits = tensor<uint8_t>(step, start_ / 8);
    const float* in = operand(step, 0);
    for (int i = 0, size = count(); i < size; i += kWidth)
      write_vector(out + i, Isa::masked(read_vector(in + i), bits, i, size));
  }

  // Its number is the largest magnitude that it lets through.
  template <class T>
  void store(const Step& step) const {
    T* out = tensor<T>(step, start_ - program_.first);
    const float* in = operand(step, 0);
    const Floats high = spread_out(step.number), low = -high;
    const auto clamped = [=](int i) {
      return VectorFunctions::clamp(read_vector(in + i), low, high);
    };
    const bool streams = (program_.stop - program_.first) * int64_t(sizeof(T)) >= kStreamedBytes &&
                         is_aligned(out, sizeof(Floats));
    const int size = count();
    int i = 0;
    if constexpr (sizeof(T) == sizeof(float))
      for (; streams && i + kWidth <= size; i += kWidth) Isa::stream_vector(out + i, clamped(i));
    for (; i + kWidth <= size; i += kWidth) Isa::write_vector(out + i, clamped(i));
    for (; i < size; ++i) assign(out[i], clamped(i)[0]);
  }

  template <class T>
  void table(const Step& step) const {
    const int64_t end = least(ceil_div(end_, step.inner), step.channels),
                  skipped = start_ / step.inner;
    const bool by_run = steps_[step.operands[0]].run != 1;
    const float* in = operand(step, 0);
    for (int64_t run = ceil_div(start_, step.inner); run < end; ++run)
      assign(*tensor<T>(step, run), in[by_run ? run - skipped : run * step.inner - start_]);
  }

  // An operand of a function: it has a value for each of the function's, or fewer.
  struct Each {
    const float* values;
    ACTNN_INLINE auto within(int) const {
      return [values = values](int i) { return read_vector(values + i); };
    }
  };

  struct Shared {
    const float* values;
    int step;  // from one run to the next
    ACTNN_INLINE auto within(int run) const {
      return [x = spread_out(values[run * step])](int) { return x; };
    }
  };

  // Looks at one more operand, until it knows the kinds of all.
  template <int Count, class Function, class... Known>
  void function(const Step& step, float* out, Function compute, int64_t inner = 0, Known... known) {
    if constexpr (sizeof...(Known) < Count) {
      const float* values = operand(step, sizeof...(Known));
      const int64_t run = steps_[step.operands[sizeof...(Known)]].run;
      if (run && run == step.run)
        return function<Count>(step, out, compute, inner, known..., Each{values});
      function<Count>(step, out, compute, run ? run : inner, known..., Shared{values, run != 0});
    } else {
      const int size = step.run == 1 ? count() : step.run ? runs(step.run) : 1;
      int64_t end = inner ? inner - start_ % inner : size;
      // The next run overwrites what a whole vector has put beyond the end of this one.
      for (int run = 0, at = 0; at < size; ++run, at = int(least(end, size)), end += inner) {
        [&, stop = int(least(end, size))](auto... x) {
          ACTNN_UNROLL
          for (int i = at; i < stop; i += kWidth) write_vector(out + i, compute(x(i)...));
        }(known.within(run)...);
      }
    }
  }

  struct Input {
    uint64_t address;
    int size;
  };

  const Program program_;
  const Step* const steps_;
  char* const* const tensors_;
  StepState* const states_;
  float* const registers_;
  int64_t start_ = 0, end_ = 0, fetched_ = 0;
  Input ahead_[kMostAhead];
  int aheads_ = 0, pauses_ = 0;
};

}  // namespace
