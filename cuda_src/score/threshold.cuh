// The indexer's thresholds and lists.
#pragma once

#include "score/scoring.cuh"

// For scores that are `flipped` by p.flip.
DEVICE Threshold threshold_of(const ScoreParams& p, u32 query) {
  if (!kThresholded || query >= p.queries) return {};
  return {flipped(ptx::load(p.threshold.at<float>(0, query)), p.flip),
          ptx::load(p.threshold_place.at<u32>(0, query)) * p.sample_step};
}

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
  } else if (threshold.passes(flipped(score, p.flip))) {
    list(p, query, reserve(p, query, 1), score, column);
  }
}
