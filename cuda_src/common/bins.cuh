// The bins of a wide histogram, and what a scorer that counts them hands to the selection.
//
// A score's bin is the leading bits of its float16 key, after rounding toward zero. That never
// reorders scores, so the bins decide only how much work is left. Bin 0 is the best.
#pragma once

#include "arch/sm90.cuh"

// The bins of two float16, in the halves of a word. The larger a number is, the better, and NaN is
// better still; or if kReversed, the other way round. Neither is -0 or a negative NaN.
template <u32 kBits, bool kReversed>
DEVICE u32 bins_of_halves(u32 halves) {
  const u32 signs = ptx::spread_half_signs(halves);
  const u32 keys = halves ^ (kReversed ? signs | 0x80008000 : ~signs & 0x7fff7fff);
  return keys >> (16 - kBits) & ((1 << kBits) - 1) * 0x10001;
}

// A row's histogram, in counts of 16 bits.
//
// It may be short: a count may overflow, and a block may add to it before another has cleared it.
// Either lowers the total. So a histogram whose total is the row's length is right, and the
// selection does without any other.
struct alignas(16) ScoreHistogram {
  static constexpr u32 kBits = 12, kBins = 1 << kBits;

  u32 pairs[kBins / 2];

  // The bins of two scores, in the halves of a word. `unit` is 1 if the largest scores are the
  // best, and else -1. Only NaN is in bin 0.
  static DEVICE u32 bins_of(float low, float high, float unit) {
    return bins_of_halves<kBits, false>(
        ptx::pack_halves_toward_zero(ptx::fused(low, unit, 0), ptx::fused(high, unit, 0)));
  }

  // Counts a bin in a histogram that lies in shared memory.
  DEVICE void count(u32 bin) { ptx::shared_add(pairs + bin / 2, bin % 2 * 0xffff + 1); }
};
