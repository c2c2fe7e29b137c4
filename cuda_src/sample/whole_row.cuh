// Rows that need a search: those with a top_k beyond the selection, or with none.
#pragma once

#include "sample/race.cuh"
#include "sample/search.cuh"

// The item of the k-th token, or none if fewer are possible.
DEVICE u64 kth_item(Passes& passes, Block& block, LogitBins bins, const Scale& scale, u32 k) {
  histogram<2>(passes, search_memory().masses, [&](u32 bits, u32) {
    return Share{bins(logit_of(bits)), is_possible(logit_of(bits))};
  });
  const Search search(block);
  if (k >= search.total()) return ~0ull;
  return token_at(search.locate(k - 1), passes, bins, {scale, true}).item;
}

// Adds up the weights of the tokens up to `last` that weigh at least `least`, and top_p's base.
DEVICE void weigh(const DrawParams& p, Passes& passes, LogitBins bins, const Scale& scale, u64 last,
                  u64 least) {
  if (last == ~0ull && least == 0) {
    return histogram<4>(passes, search_memory().masses, [&](u32 bits, u32) {
      return Share{bins(logit_of(bits)), scale(logit_of(bits))};
    });
  }
  histogram<2>(passes, search_memory().masses, [&](u32 bits, u32 column) {
    const u64 weight = scale(logit_of(bits));
    const bool top = make_item(key_for(bits), column) <= last;
    if (top && weight >= least) return Share{bins(logit_of(bits)), weight};
    const bool counts =
        p.order == FilterOrder::joint || (top && p.order == FilterOrder::top_k_first);
    return Share{kDroppedBin, counts ? weight : 0};
  });
}

// The nucleus ends in the bin `cut`, if that is any. Only a winner from that very bin can be in
// doubt, and only then is the bin searched.
DEVICE i32 race_to_cut(Passes& passes, const Heat& heat, LogitBins bins, const Scale& scale,
                       u64 least, BinPlace cut) {
  u64 last = 0;  // not known yet
  const auto judge = [&](u32 bits, u32 column) {
    const u32 bin = bins(logit_of(bits));
    const u64 weight = scale(logit_of(bits));
    if (weight < least || bin > cut.bin) return Verdict::dropped;
    if (bin < cut.bin || search_memory().masses[bin] - weight <= cut.place) return Verdict::kept;
    if (!last) return Verdict::unsure;
    return make_item(key_for(bits), column) <= last ? Verdict::kept : Verdict::dropped;
  };
#pragma unroll 1
  while (true) {
    const Heat::Result result = heat.result(passes, judge);
    if (!result.unsure) return result.token;
    last = token_at(cut, passes, bins, {scale, false}).item;
  }
}

DEVICE void draw_from_all(const DrawParams& p) {
  const Rule rule = row_rule(p);
  Passes passes(p);
  Block block;
  Heat heat(rule);
  u32 best = kAbsent, worst = 0;
  const auto note = [&](u32 bits, u32) {
    best = lesser(best, key_for(bits)), worst = greater(worst, key_for(bits));
  };
  if (rule.races()) {
    passes.each_token([&](u32 bits, u32 column) { note(bits, column), heat.enter(bits, column); });
  } else {
    passes.each_token(note);
  }
  Passes::await_open();
  const Entry extremes = winner_of_row({best, 0, 0, ~worst}, passes);
  if (!is_possible(Codec::value(extremes.key))) return put_nothing(p);

  const Scale scale(Codec::value(extremes.key), rule.temperature(), p.columns);
  const u64 least = rule.least_weight(scale.of_best());
  const float range = gap(scale.best(), Codec::value(~extremes.rival));
  const auto bins =
      LogitBins::over(scale.best(), lesser(range, kWeightlessGap * rule.temperature()));
  const u64 last = rule.k() < p.columns ? kth_item(passes, block, bins, scale, rule.k()) : ~0ull;
  BinPlace cut = {kMassBins};
  if (!rule.races() || rule.has_top_p()) {
    weigh(p, passes, bins, scale, last, least);
    const Search search(block);
    const u64 base = search.total() + search_memory().masses[kDroppedBin];
    if (!rule.races()) {
      return conclude(
          p, {last, least, search.total(), scale.best(), rule.temperature()}, base,
          [&](u64 place) { return token_at(search.locate(place), passes, bins, {scale, false}); });
    }
    if (rule.target(base) < search.total()) cut = search.locate(rule.target(base) - 1);
  }
  const i32 token = race_to_cut(passes, heat, bins, scale, least, cut);
  if (passes.group.leads()) put_token(p, token);
}
