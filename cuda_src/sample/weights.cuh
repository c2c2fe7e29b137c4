// Probabilities as integer weights.
//
// Integers add up the same in any order, and deepselect_cupy/_sample/weights.py takes the same
// steps, so a result is the same on every path and on the host.
#pragma once

#include "common/keys.cuh"

constexpr u32 kFractionBits = 26;     // of an exponent
constexpr float kWeightlessGap = 28;  // in temperatures

// A logit's bits are the low ones of a word.
DEVICE float logit_of(u32 bits) { return ptx::widen<kDtype>(bits); }
DEVICE u32 key_for(u32 bits) { return Codec(true).keys(bits) & kAbsent; }

// False for NaN too.
DEVICE bool is_possible(float logit) { return logit > ptx::as_float(0xff800000); }

// How far a logit is below the best, which may be infinite.
DEVICE float gap(float best, float logit) { return ptx::positive_part(best - logit); }

// An infinite logit stays so at any temperature.
template <class Real>
DEVICE Real tempered(Real logit, Real temperature) {
  return logit - logit == 0 ? ptx::quotient(logit, temperature) : logit;
}

// Beyond these bounds, a temperature changes nothing.
DEVICE float bounded(float temperature) { return lesser(greater(0x1p-60f, temperature), 0x1p100f); }

// Weighs tokens against the row's best.
class Scale {
 public:
  DEVICE Scale(float best, float temperature, u32 columns)
      : best_(best),
        factor_(1.4426950408889634 * (1 << kFractionBits) / bounded(temperature)),
        shift_(lesser(8u, 31 - ptx::highest_bit(columns | 1))) {}  // so that a row's sum fits

  DEVICE float best() const { return best_; }
  DEVICE u64 of_best() const { return 1ull << 31 << shift_; }

  DEVICE u64 operator()(float logit) const {
    // 2^-f for f in [0, 1), to within 4e-9 and never rising, times 2^31.
    const u32 fixed = ptx::saturated(gap(best_, logit) * factor_);
    const u32 fraction = fixed << (32 - kFractionBits);
    u32 power = 235067;
    power = 2740586 - ptx::multiply_high(power, fraction);
    power = 20574879 - ptx::multiply_high(power, fraction);
    power = 119167556 - ptx::multiply_high(power, fraction);
    power = 515878398 - ptx::multiply_high(power, fraction);
    power = 1488522025 - ptx::multiply_high(power, fraction);
    power = (1u << 31) - ptx::multiply_high(power, fraction);
    return u64(power) * (1u << shift_) >> (fixed >> kFractionBits);
  }

 private:
  float best_, factor_;
  u32 shift_;
};
