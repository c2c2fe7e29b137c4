// A fused selection lists the scores that rank no worse than one from a sample, its threshold.
//
// Whatever the threshold, the scores that pass are all NaNs and a prefix of the numbers in rank
// order. So if k numbers passed and their list had room, it holds the top k. topk/list_rows.cu
// checks that, and leaves any other query to be redone densely.
#pragma once

#include "arch/sm90.cuh"

DEVICE float minus_infinity() { return ptx::as_float(0xff800000); }
DEVICE u32 magnitude_bits(float x) { return ptx::as_bits(x) << 1 >> 1; }
DEVICE float flipped(float x, u32 flip) { return ptx::as_float(ptx::as_bits(x) ^ flip); }

// The greater a score, the better.
struct Threshold {
  float value = ptx::as_float(0x7f800000);
  u32 last_tie = ~0u;  // the threshold's own column

  // Call it with a tile's first column. From the tile after the threshold's own, a tie has lost.
  DEVICE void reach(u32 column) {
    if (column <= last_tie) return;
    last_tie = ~0u;
    const u32 bits = ptx::as_bits(value), magnitude = magnitude_bits(value);
    if (bits == 0x7f800000 || magnitude > 0x7f800000) return;
    value = ptx::as_float(magnitude == 0 ? 1 : bits == magnitude ? bits + 1 : bits - 1);
  }

  DEVICE bool passes(float score) const { return ptx::not_below(score, value); }
  DEVICE bool passes_as_number(float score) const { return ptx::at_least(score, value); }
};
