// Lists the scores of a query that rank no worse than one from a sample of them, its threshold.
//
// Whatever the threshold, the scores that pass are all NaNs and a prefix of the numbers in rank
// order. So if k numbers passed and their list had room, it holds the top k. topk/list_rows.cu
// checks that, and leaves any other query to be redone densely.
#pragma once

#include "score/scoring.cuh"

DEVICE float flipped(float x, u32 flip) { return ptx::as_float(ptx::as_bits(x) ^ flip); }

class Threshold {
 public:
  Threshold() = default;

  DEVICE Threshold(const ScoreParams& p, u32 query) {
    if (!kThresholded || query >= p.queries) return;
    value_ = flipped(ptx::load(p.threshold.at<float>(0, query)), p.flip);
    last_tie_ = ptx::load(p.threshold_place.at<u32>(0, query)) * p.sample_step;
  }

  // Call it with a tile's first column. From the tile after the threshold's own, a tie has lost.
  DEVICE void reach(u32 column) {
    if (column <= last_tie_) return;
    last_tie_ = ~0u;
    const u32 bits = ptx::as_bits(value_), magnitude = bits << 1 >> 1;
    if (bits == 0x7f800000 || magnitude > 0x7f800000) return;
    value_ = ptx::as_float(magnitude == 0 ? 1 : bits == magnitude ? bits + 1 : bits - 1);
  }

  DEVICE bool passes(float score, u32 flip) const {
    return ptx::not_below(flipped(score, flip), value_);
  }

 private:
  float value_ = ptx::as_float(0x7f800000);
  u32 last_tie_ = ~0u;
};

// The first of `count` slots in a query's list. Some may lie beyond its end.
DEVICE u32 reserve(const ScoreParams& p, u32 query, u32 count) {
  return ptx::global_add(&p.counters.at<Counters>(0, query)->passed, count);
}

DEVICE void list(const ScoreParams& p, u32 query, u32 slot, float score, u32 column) {
  if (slot >= p.capacity) return;
  ptx::store(p.scores.at<float>(0, query) + slot, score);
  ptx::store(p.listed.at<u32>(0, query) + slot, column);
}

// Stores a score, or lists it at once if it passes.
DEVICE void emit(const ScoreParams& p, u32 sequence, u32 query, const Threshold& threshold,
                 float score, u32 column) {
  if constexpr (!kThresholded) {
    ptx::store(p.scores.at<float>(sequence, query) + column, score);
  } else if (threshold.passes(score, p.flip)) {
    list(p, query, reserve(p, query, 1), score, column);
  }
}
