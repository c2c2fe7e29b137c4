// Applies top_p to a row's ranked tokens, and writes the token that it draws, or what it keeps.
#pragma once

#include "sample/running_sum.cuh"

DEVICE Rule row_rule(const DrawParams& p) {
  return {p, sample_header().settings, BlockGroup::whole_cluster(p).row};
}

// One whole block of the row calls put_token and put_kept.
DEVICE void put_token(const DrawParams& p, i32 token) {
  if (ptx::thread() == 0) ptx::store(p.indices.at<i32>(BlockGroup::whole_cluster(p).row), token);
}

DEVICE void put_kept(const DrawParams& p, const Kept& kept) {
  if (ptx::thread() == 0) kept.store(p.indices.at<Kept>(BlockGroup::whole_cluster(p).row));
}

DEVICE void put_nothing(const DrawParams& p) {
  if (!BlockGroup::whole_cluster(p).leads()) return;
  if (p.source != Source::none) return put_token(p, -1);
  put_kept(p, {0, 0, 0, ptx::as_float(~0u), 1});
}

// `kept` is what passes top_k and min_p, and top_p is a share of `base`. find(place) gives the
// Token at a place in the mass.
//
// The last token of a nucleus takes its mass beyond the target, so a draw has to find that token
// first. A keyed draw asks a second random number whether it falls into that excess. As a rule the
// kept mass tells that it does not, and then it draws within the target.
template <class Find>
DEVICE void conclude(const DrawParams& p, Kept kept, u64 base, Find find) {
  const Rule rule = row_rule(p);
  const u64 target = rule.target(base);
  const double first = rule.uniform(0), second = rule.uniform(1);
  const auto is_within = [&](u64 mass) {
    return rule.is_keyed() && place_in(mass, second) < target;
  };
  bool cuts = target < kept.mass;
  if (cuts && is_within(kept.mass)) cuts = false, kept.mass = target;
#pragma unroll 1
  for (; cuts || p.source != Source::none; cuts = false) {  // so that `find` is compiled once
    const Token token = find(cuts ? target - 1 : place_in(kept.mass, first));
    if (!cuts || (rule.is_keyed() && !is_within(token.through))) {
      if (BlockGroup::whole_cluster(p).leads()) put_token(p, column_of(token.item));
      return;
    }
    kept.last = token.item, kept.mass = rule.is_keyed() ? target : token.through;
  }
  if (BlockGroup::whole_cluster(p).leads()) put_kept(p, kept);
}
