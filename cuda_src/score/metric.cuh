// A vector search's score, from a dot product and a term for each vector (see norms.cu).
#pragma once

#include "score/scoring.cuh"

enum class Metric { ip, cosine, l2 };
constexpr Metric kMetric = Metric::METRIC;
constexpr bool kHasTerms = kMetric != Metric::ip;
constexpr u32 kFlip = kMetric == Metric::l2 ? 0x80000000 : 0;

DEVICE float query_term(const ScoreParams& p, u32 query) {
  return kHasTerms && query < p.queries ? ptx::load(p.query_terms.at<float>(0, query)) : 0;
}

DEVICE float closeness(float dot, float key_term) {
  return kMetric == Metric::l2 ? 2 * dot - key_term : kHasTerms ? dot * key_term : dot;
}

// A greater closeness never has a worse score, so the epilogue may test the greatest of several.
DEVICE float score_of(float closeness, float query_term) {
  if (kMetric == Metric::l2) return ptx::relu(query_term - closeness);
  return kHasTerms ? closeness * query_term : closeness;
}
