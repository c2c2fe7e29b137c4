// The indexer's thresholds and lists.
#pragma once

#include "score/scoring.cuh"

// A query's threshold, to be compared with scores that are `flipped` by p.flip.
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
