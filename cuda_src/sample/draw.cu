// `sample`: the epilogue draws a token from the winners.
#include "sample/whole_row.cuh"
#include "topk/methods.cuh"

// The mass of a row's top k, and that of its tokens of at least some weight.
struct Masses {
  u64 top, likely;
};

DEVICE Masses masses_of(WholeRow& row, const DrawParams& p, u32 k, const Scale& scale, u64 least) {
  Spot last = {kAbsent, k};  // the k-th key, and how many are better
  if (k < p.columns) last = row.key_spanning(k - 1, Question::counts);
  Masses masses;
  row.masses(last.index, least, masses.top, masses.likely);
  masses.top += (k - last.before) * scale(last.index);
  return masses;
}

// Draws among the top k, of which `count` are sorted. kBeyond: those are not all of them. Even
// then they hold most of the mass as a rule, so the row is searched only for a place behind them.
template <bool kBeyond>
DEVICE i32 draw_token(const DrawParams& p, u32 count, u32 k, WholeRow& row, Block& block) {
  const u64* items = sort_items(p);
  const Rule rule(p, Team::whole_cluster(p).row);
  const Scale scale(p, Team::whole_cluster(p).row, key_of(items[0]));
  if (scale.is_empty()) return -1;
  const auto weight = [&](u32 i) { return scale(key_of(items[i])); };
  const auto sorted = running_sum(count, block, weight);

  const u64 least = rule.least_weight(scale);
  Masses masses = {sorted.total(), sorted.total()};
  if constexpr (kBeyond) {
    masses = masses_of(row, p, k, scale, least);
  } else if (least) {
    const auto if_likely = [&](u32 i) { return weight(i) >= least ? weight(i) : 0; };
    masses.likely = running_sum(count, block, if_likely).total();
  }
  const u64 place = rule.place(masses.top, masses.likely, [&](u64 at) {
    if (kBeyond && at >= sorted.total()) {
      const Spot spot = row.key_spanning(at, Question::weights);
      return at - (at - spot.before) % scale(spot.index) + scale(spot.index);
    }
    const Spot spot = sorted.find(at);
    return spot.before + weight(spot.index);
  });
  if (kBeyond && place >= sorted.total()) return row.token_spanning(place, scale);
  return column_of(items[sorted.find(place).index]);
}

DEVICE void put_token(const DrawParams& p, i32 token) {
  if (Team::whole_cluster(p).rank == 0 && ptx::thread() == 0)
    ptx::store(p.indices.at<i32>(Team::whole_cluster(p).row), token);
}

template <bool kBeyond>
DEVICE void write_token(const DrawParams& p, u32 count, u32 k, Block& block) {
  WholeRow row(p, key_of(sort_items(p)[0]), block);
  const i32 token = draw_token<kBeyond>(p, count, k, row, block);
  if (kBeyond) row.dismiss();
  put_token(p, token);
}

COLD void draw_beyond(const DrawParams& p, u32 count, u32 k, Block block) {
  if (Team::whole_cluster(p).rank == 0) {
    write_token<true>(p, count, k, block);
  } else if constexpr (kClustered) {
    answer_questions(p);
  }
}

struct Draw {
  static DEVICE u32 k(const DrawParams& p, u32 row) { return lesser(top_k_of(p, row), p.k); }
  static DEVICE void all(const DrawParams& p, const Row&) { put_token(p, -1); }
  static DEVICE void nan(const DrawParams& p, const Row&) { put_token(p, -1); }

  template <class Held>
  static DEVICE void finish(const DrawParams& p, const Winners<Held>& winners, Block& block) {
    winners.sort(block);
    const u32 count = winners.total, k = top_k_of(p, Team::whole_cluster(p).row);
    if (k > count) return draw_beyond(p, count, k, block);
    if (Team::whole_cluster(p).rank == 0) write_token<false>(p, count, k, block);
  }
};

KERNEL(draw, DrawParams) { METHOD<Draw>(p); }
