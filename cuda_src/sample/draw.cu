// `sample`, and the first launch of `filter_logits`: the epilogue draws a token from the winners.
#include "sample/whole_row.cuh"
#include "topk/methods.cuh"

// Adds up the mass of the whole row, of which top_p is a share in the joint order. `best` is this
// thread's best key among the winners.
COLD u64 mass_of_row(const DrawParams& p, u32 best) {
  ptx::sync_block();  // it does not know its caller's turn
  Passes passes(p);
  Block block;
  best = ptx::warp_min(passes.trade({{block.min_threads(best)}}, ~0u).word[0]);
  const Scale scale(Codec::value(best), row_rule(p).temperature(), p.columns);
  u64 mass = 0;
  passes.each_token([&](u32 bits, u32) { mass += scale(logit_of(bits)); });
  mass = passes.sum_blocks(block.sum_threads(mass).total);
  ptx::sync_block();
  return mass;
}

// Draws from the sorted top k. top_p is a share of `base`, or if that is 0, of what the filters
// keep.
DEVICE void draw_from_top(const DrawParams& p, u32 k, u64 base, Block& block) {
  const u64* items = sort_items(p);
  const Rule rule = row_rule(p);
  const Scale scale(Codec::value(key_of(items[0])), rule.temperature(), p.columns);
  if (!is_possible(scale.best())) return put_nothing(p);
  const auto weight = [&](u32 i) { return scale(Codec::value(key_of(items[i]))); };
  const auto sums = running_sum(k, block, weight);
  const u64 least = rule.least_weight(scale.of_best());
  const auto if_likely = [&](u32 i) { return weight(i) >= least ? weight(i) : 0; };
  const u64 mass = least ? running_sum(k, block, if_likely).total() : sums.total();
  const auto find = [&](u64 place) {
    const Spot spot = sums.find(place);
    return Token{items[spot.index], spot.before + weight(spot.index)};
  };
  if (!base) base = p.order == FilterOrder::min_p_first ? mass : sums.total();
  conclude(p, {items[k - 1], least, mass, scale.best(), rule.temperature()}, base, find);
}

struct Draw {
  static constexpr bool kDeclines = true;

  static DEVICE u32 k(const DrawParams& p, u32 row) {
    const u32 name = ptx::thread();
    if (name < kSettings) sample_header().settings[name] = p.setting(name, row);
    ptx::sync_block();
    const u32 k = row_rule(p).k();
    return k > 1 && k <= p.k ? k : 0;
  }

  static DEVICE void all(const DrawParams& p, const Row&) {
    if (row_rule(p).k() <= 1) return draw_best(p);
    if (row_rule(p).races() && !row_rule(p).has_top_p() && !row_rule(p).has_min_p())
      return draw_unfiltered(p);
    draw_from_all(p);
  }

  static DEVICE void nan(const DrawParams& p, const Row&) { put_nothing(p); }

  template <class Held>
  static DEVICE void finish(const DrawParams& p, const Winners<Held>& winners, Block& block) {
    u64 base = 0;
    if (p.order == FilterOrder::joint && row_rule(p).has_top_p() && winners.total < p.columns) {
      u32 best = kAbsent;
      for (u32 i = ptx::thread(); i < winners.count; i += ptx::threads())
        best = lesser(best, winners.key(i));
      base = mass_of_row(p, best);
    }
    winners.sort(block);
    if (winners.row.group.leads()) draw_from_top(p, winners.total, base, block);
  }
};

SELECTING_KERNEL(draw, DrawParams) {
  Passes::open();
  METHOD<Draw>(p);
}
