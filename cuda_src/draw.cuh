// Draws a token, given a row's best in rank order.
#pragma once

#include "sort.cuh"
#include "whole_row.cuh"

// The mass of a row's top k, and that of its tokens of at least some weight.
struct Masses {
  u64 top, likely;
};

DEVICE Masses masses_of(const WholeRow& row, const Params& p, u32 k, const Scale& scale, u64 least,
                        Block& block) {
  Spot last = {kAbsent, k};  // the k-th key, and how many are better
  if (k < p.columns) last = row.key_spanning(k - 1, nullptr);
  u64 better = 0, likely = 0;
  row.each_key([&](u32 key) {
    const u64 weight = scale(key);
    better += key < last.index ? weight : 0;
    likely += weight >= least ? weight : 0;
  });
  return {block.sum_threads(better).total + (k - last.before) * scale(last.index),
          block.sum_threads(likely).total};
}

// Draws among the top k, of which `count` are sorted. kBeyond: those are not all of them. Even
// then they hold most of the mass as a rule, so the row is searched only for a place behind them.
template <bool kBeyond>
DEVICE i32 draw(const Params& p, u32 count, u32 k, Block& block) {
  const u64* items = sort_items(p);
  const Rule rule(p, Cluster::row());
  const Scale scale(p, Cluster::row(), key_of(items[0]));
  if (scale.is_empty()) return -1;
  const WholeRow row(p, block);
  const auto weight = [&](u32 i) { return scale(key_of(items[i])); };
  const auto sorted = running_sum(count, block, weight);

  const u64 least = rule.least_weight(scale);
  Masses masses = {sorted.total(), sorted.total()};
  if constexpr (kBeyond) {
    masses = masses_of(row, p, k, scale, least, block);
  } else if (least) {
    const auto if_likely = [&](u32 i) { return weight(i) >= least ? weight(i) : 0; };
    masses.likely = running_sum(count, block, if_likely).total();
  }
  const u64 place = rule.place(masses.top, masses.likely, [&](u64 at) {
    if (kBeyond && at >= sorted.total()) {
      const Spot spot = row.key_spanning(at, &scale);
      return at - (at - spot.before) % scale(spot.index) + scale(spot.index);
    }
    const Spot spot = sorted.find(at);
    return spot.before + weight(spot.index);
  });
  if (kBeyond && place >= sorted.total()) {
    const Spot spot = row.key_spanning(place, &scale);
    return row.column_with(spot.index, (place - spot.before) / scale(spot.index));
  }
  return column_of(items[sorted.find(place).index]);
}

COLD i32 draw_beyond(const Params& p, u32 count, u32 k, Block block) {
  return draw<true>(p, count, k, block);
}

DEVICE void write_token(const Params& p, u32 count, Block& block) {
  const u32 k = top_k_of(p, Cluster::row());
  const i32 token = k > count ? draw_beyond(p, count, k, block) : draw<false>(p, count, k, block);
  if (ptx::thread() == 0) ptx::store(p.row<i32>(kIndices, Cluster::row()), token);
}
