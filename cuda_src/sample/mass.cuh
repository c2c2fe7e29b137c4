// A row's sampling settings, and its probabilities as integer weights.
//
// Integers add up the same in any order, and deepselect_cupy/_sample/host.py takes the same steps,
// so a draw gives the same token on every path and on the host.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

// One for each row, or else the scalar.
struct Setting {
  Strided<1> array;
  double scalar;
};

// Each row's token goes to `indices`, as int32.
struct DrawParams : Params {
  Setting top_k, top_p, min_p, temperature, uniform;
  u64 seed;
  u32 seeded;  // the seed takes the place of `uniform`
};

// What a draw keeps in Header::spare.
struct DrawHeader {
  u64 spot[2];      // see RunningSum
  Vec question[2];  // see whole_row.cuh
};

static_assert(sizeof(DrawHeader) <= sizeof(Header::spare));

DEVICE DrawHeader& draw_header() { return *reinterpret_cast<DrawHeader*>(header().spare); }

constexpr u32 kFractionBits = 26;  // of an exponent

DEVICE float real_setting(const Setting& setting, u32 row) {
  const Strided<1>& array = setting.array;
  if (!array) return setting.scalar;
  return array.is_wide() ? ptx::load(array.at<double>(row)) : ptx::load(array.at<float>(row));
}

// From 1 to the row's length.
DEVICE u32 top_k_of(const DrawParams& p, u32 row) {
  const Setting& top_k = p.top_k;
  const i64 k = top_k.array.integer(top_k.scalar, row);
  if (!(real_setting(p.temperature, row) > 0)) return 1;
  return k > 0 && k < p.columns ? k : p.columns;
}

// The top 24 bits of SplitMix64's output number `row` (Steele, Lea and Flood, 2014).
DEVICE float seeded_uniform(u64 seed, u64 row) {
  u64 x = seed + (row + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return float(u32(x >> 40)) * 0x1p-24f;
}

// Weighs tokens against the row's best.
class Scale {
 public:
  DEVICE Scale(const DrawParams& p, u32 row, u32 best_key) : best_(Codec::value(best_key)) {
    const float temperature = real_setting(p.temperature, row);
    factor_ = 1.4426950408889634 * (1 << kFractionBits) / greater(0x1p-60f, temperature);
    shift_ = lesser(8u, 31 - ptx::highest_bit(p.columns));  // so that a row's sum fits
  }

  DEVICE bool is_empty() const { return ptx::as_bits(best_) == 0xff800000; }
  DEVICE u64 of_best() const { return 1ull << 31 << shift_; }

  DEVICE u64 operator()(u32 key) const {
    const float x = Codec::value(key), exponent = x == best_ ? 0 : (best_ - x) * factor_;
    if (!(exponent < 0x1p32f)) return 0;
    // 2^-f for f in [0, 1), to within 4e-9 and never rising, times 2^31.
    const u32 fixed = exponent, fraction = fixed << (32 - kFractionBits);
    u32 power = 235067;
    power = 2740586 - ptx::multiply_high(power, fraction);
    power = 20574879 - ptx::multiply_high(power, fraction);
    power = 119167556 - ptx::multiply_high(power, fraction);
    power = 515878398 - ptx::multiply_high(power, fraction);
    power = 1488522025 - ptx::multiply_high(power, fraction);
    power = (1u << 31) - ptx::multiply_high(power, fraction);
    return u64(power) << shift_ >> (fixed >> kFractionBits);
  }

 private:
  float best_, factor_;
  u32 shift_;
};

DEVICE u64 rounded_up(double x) { return u64(x) + (double(u64(x)) < x); }

// A row's cut-offs and its random number, as masses. Values out of range count as the nearest.
class Rule {
 public:
  DEVICE Rule(const DrawParams& p, u32 row)
      : top_p_(real_setting(p.top_p, row)),
        min_p_(real_setting(p.min_p, row)),
        uniform_(real_setting(p.uniform, row)) {
    if (p.seeded) {
      uniform_ = seeded_uniform(p.seed, p.first_row + row * p.row_step);
    }
  }

  DEVICE u64 least_weight(const Scale& scale) const {
    return min_p_ > 0 ? rounded_up(double(lesser(min_p_, 1.f)) * scale.of_best()) : 0;
  }

  // The place in the cumulative mass at which to draw. The top k have `mass`, the tokens of at
  // least the least weight have `likely`, and through(place) is where the token at a place ends.
  template <class Through>
  DEVICE u64 place(u64 mass, u64 likely, Through through) const {
    if (top_p_ < 1)
      mass = through(greater(rounded_up(double(greater(0.f, top_p_)) * mass), 1ull) - 1);
    mass = lesser(mass, likely);
    return lesser(u64(double(lesser(greater(0.f, uniform_), 1.f)) * mass), mass - 1);
  }

 private:
  float top_p_, min_p_, uniform_;
};

// Which of some weights spans a place in their running sum, and the sum before it.
struct Spot {
  u32 index;
  u64 before;
};

// The running sum of weight(0) to weight(count - 1). A whole block takes part in every call.
template <class Weight>
class RunningSum {
 public:
  DEVICE RunningSum(u32 count, Weight weight, Block& block) : weight_(weight) {
    const u32 each = divide_up(count, ptx::threads());
    first_ = lesser(ptx::thread() * each, count);
    for (u32 i = first_; i < lesser(first_ + each, count); ++i) own_ += weight(i);
    sums_ = block.sum_threads(own_);
  }

  DEVICE u64 total() const { return sums_.total; }

  // The place must be under the total.
  DEVICE Spot find(u64 place) const {
    if (place - sums_.before < own_) {
      Spot spot = {first_, sums_.before};
      for (u64 weight; spot.before + (weight = weight_(spot.index)) <= place; ++spot.index) {
        spot.before += weight;
      }
      draw_header().spot[0] = spot.index, draw_header().spot[1] = spot.before;
    }
    ptx::sync_block();
    const Spot spot = {u32(draw_header().spot[0]), draw_header().spot[1]};
    ptx::sync_block();
    return spot;
  }

 private:
  Weight weight_;
  u32 first_;
  u64 own_ = 0;
  SumsOf<u64> sums_;
};

template <class Weight>
DEVICE RunningSum<Weight> running_sum(u32 count, Block& block, Weight weight) {
  return {count, weight, block};
}
