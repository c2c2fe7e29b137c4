// Rows that need a search: those with a top_k beyond the selection, or with none.
#pragma once

#include "sample/outcome.cuh"
#include "sample/search.cuh"

constexpr float kWeightlessGap = 28;  // in temperatures

// The item of the k-th token, or none if fewer are possible.
DEVICE u64 kth_item(Passes& passes, Block& block, LogitBins bins, const Scale& scale, u32 k) {
  histogram<2>(passes, search_memory().masses, [&](u32 bits, u32) {
    return Share{bins(logit_of(bits)), is_possible(logit_of(bits))};
  });
  Search search(passes, block, bins, {scale, true});
  return k < search.total() ? search.find(k - 1).item : ~0ull;
}

DEVICE void draw_from_all(const DrawParams& p) {
  Passes passes(p);
  Block block;
  u32 best = kAbsent, worst = 0;
  passes.each_token([&](u32 bits, u32) {
    best = lesser(best, key_for(bits)), worst = greater(worst, key_for(bits));
  });
  best = block.min_threads(best), worst = ~block.min_threads(~worst);
  if constexpr (kClustered) {
    ptx::cluster_wait();
    const Vec notes = passes.trade({{~best, worst}}, 0);
    best = ~ptx::warp_max(notes.word[0]), worst = ptx::warp_max(notes.word[1]);
  }
  if (!is_possible(Codec::value(best))) return put_nothing(p);

  const Rule rule = own_rule(p);
  const Scale scale(Codec::value(best), rule.temperature(), p.columns);
  const u64 least = rule.least_weight(scale.of_best());
  const bool has_top_k = rule.k() < p.columns;

  const float range = gap(scale.best(), Codec::value(worst));
  const auto bins =
      LogitBins::over(scale.best(), lesser(range, kWeightlessGap * rule.temperature()));
  const u64 last = has_top_k ? kth_item(passes, block, bins, scale, rule.k()) : ~0ull;
  if (has_top_k || least) {
    histogram<2>(passes, search_memory().masses, [&](u32 bits, u32 column) {
      const u64 weight = scale(logit_of(bits));
      const bool top = make_item(key_for(bits), column) <= last;
      if (top && weight >= least) return Share{bins(logit_of(bits)), weight};
      const bool counts =
          p.order == FilterOrder::joint || (top && p.order == FilterOrder::top_k_first);
      return Share{kDroppedBin, counts ? weight : 0};
    });
  } else {
    histogram<4>(passes, search_memory().masses,
                 [&](u32 bits, u32) { return Share{bins(logit_of(bits)), scale(logit_of(bits))}; });
  }
  Search search(passes, block, bins, {scale, false});
  conclude(
      p, {last, least, search.total(), scale.best(), rule.temperature()},
      search.total() + search_memory().masses[kDroppedBin],
      [&](u64 place) { return search.find(place); },
      [&](u64 place) { return search.bound(place); });
}
