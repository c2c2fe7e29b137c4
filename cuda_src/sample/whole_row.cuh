// Rows that skip the selection: greedy ones, and those with a top_k beyond it, or with none.
#pragma once

#include "sample/outcome.cuh"
#include "sample/search.cuh"

constexpr u32 kMostSorted = 4096;     // MAX_K in deepselect_cupy/_topk/plan.py
constexpr float kWeightlessGap = 28;  // in temperatures

DEVICE void draw_best(const DrawParams& p) {
  Passes passes(p);
  Block block;
  u64 own = ~0ull;
  passes.each_token(
      [&](u32 bits, u32 column) { own = lesser(own, make_item(key_for(bits), column)); });
  const u32 key = block.min_threads(key_of(own));
  const u32 column = block.min_threads(key_of(own) == key ? column_of(own) : ~0u);
  if constexpr (kClustered) ptx::cluster_wait();
  const Vec notes = passes.trade({{key, column}}, ~0u);
  if (!passes.team.leads() || warp() > 0) return;
  const u32 best = ptx::warp_min(notes.word[0]);
  const u32 first = ptx::warp_min(notes.word[0] == best ? notes.word[1] : ~0u);
  if (p.columns == 0 || !is_possible(Codec::value(best))) return put_nothing(p);
  if (p.source != Source::none) return put_token(p, first);
  const Scale scale(Codec::value(best), 1, p.columns);
  put_kept(p,
           {make_item(best, first), 0, scale.of_best(), scale.best(), own_rule(p).temperature()});
}

// Without top_k and top_p, no rank matters. The block whose share has the place finishes alone.
DEVICE void draw_by_column(const DrawParams& p, Passes& passes, Block& block, const Scale& scale,
                           u64 least) {
  const auto weight = [&](float logit) {
    const u64 own = scale(logit);
    return own < least ? 0 : own;
  };
  u64 mass = 0;
  passes.each_token([&](u32 bits, u32) { mass += weight(logit_of(bits)); });
  mass = wide_warp_sum(mass);
  const auto warps = running_sum(ptx::threads(), block, [&](u32 i) { return i % 32 ? 0 : mass; });
  const SumsOf<u64> blocks = passes.sum_blocks(warps.total());
  const u64 place = place_in(blocks.total, own_rule(p).uniform(0)) - blocks.before;
  if (place >= warps.total()) return;
  const Spot run = warps.find(place);
  const Window window = passes.columns_of(run.index / 32);
  const auto of_column = [&](u32 i) { return weight(passes.logit(window.from + i)); };
  const Spot spot = running_sum(window.length(), block, of_column).find(place - run.before);
  put_token(p, window.from + spot.index);
}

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
  if (rule.is_keyed() && !has_top_k && !rule.has_top_p() && p.columns > kMostSorted)
    return draw_by_column(p, passes, block, scale, least);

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
