// Rows whose token is the best by some score: greedy ones, and those without any filter.
#pragma once

#include "sample/outcome.cuh"

// The lowest key wins, then the lowest tie.
struct Entry {
  u32 key, tie, column;

  // `least` reduces a word over some threads.
  template <class Least>
  DEVICE Entry winner(Least least) const {
    const u32 best = least(key), first = least(key == best ? tie : ~0u);
    return {best, first, least(key == best && tie == first ? column : ~0u)};
  }
};

DEVICE Entry winner_of_row(const Entry& own, Passes& passes, Block& block) {
  const Entry best = own.winner([&](u32 x) { return block.min_threads(x); });
  if constexpr (kClustered) {
    ptx::cluster_wait();
    const Vec note = passes.trade({{best.key, best.tie, best.column}}, ~0u);
    return Entry{note.word[0], note.word[1], note.word[2]}.winner(
        [](u32 x) { return ptx::warp_min(x); });
  }
  return best;
}

DEVICE void draw_best(const DrawParams& p) {
  Passes passes(p);
  Block block;
  u64 own = ~0ull;
  passes.each_token(
      [&](u32 bits, u32 column) { own = lesser(own, make_item(key_for(bits), column)); });
  const Entry best = winner_of_row({key_of(own), 0, column_of(own)}, passes, block);
  if (!passes.team.leads() || warp() > 0) return;
  if (p.columns == 0 || !is_possible(Codec::value(best.key))) return put_nothing(p);
  if (p.source != Source::none) return put_token(p, best.column);
  const Scale scale(Codec::value(best.key), 1, p.columns);
  put_kept(p, {make_item(best.key, best.column), 0, scale.of_best(), scale.best(),
               own_rule(p).temperature()});
}

// The Gumbel-max trick: the best of logit + temperature * noise is a draw from the softmax. A
// token's noise is -log(-log(1 - v)), and v is a hash of its column, in (0, 1).
class Race {
 public:
  DEVICE explicit Race(const Rule& rule)
      : temperature_(bounded(rule.temperature())), stream_(rule.stream()) {}

  // No two columns have the same. The constants are those of Chris Wellons's triple32.
  DEVICE u32 hash(u32 column) const {
    u32 x = column * 0x9e3779b1 + u32(stream_);
    x = (x ^ x >> 17 ^ u32(stream_ >> 32)) * 0xed5ad4bb;
    x = (x ^ x >> 11) * 0xac4c1b51;
    return (x ^ x >> 15) * 0x31848bab;
  }

  DEVICE float score(float logit, u32 column) const {
    return logit + ptx::product(temperature_, noise(hash(column)));
  }

  // No less than the score, since -log(1 - v) is more than v + v^2 / 2. It is far cheaper.
  DEVICE float bound(float logit, u32 column) const {
    const float scaled = hash(column) | 1, less = scaled * (1 + scaled * 0x1p-33f);
    return logit + ptx::product(temperature_, kLn2 * 32 + kSlack - kLn2 * ptx::rough_log2(less));
  }

  DEVICE Entry entry(float logit, u32 column) const {
    return {key_of_score(score(logit, column)), hash(column), column};
  }

  // 0 for NaN.
  static DEVICE u32 key_of_score(float score) {
    const u32 bits = ptx::as_bits(score + 0.f);
    return score != score ? 0 : bits >> 31 ? bits : bits ^ 0x7fffffff;
  }

  static constexpr u32 kImpossible = 0xff800000;  // the key of -inf

 private:
  static constexpr float kLn2 = 0.69314718f, kSlack = 1e-4f;  // for the rough logarithm

  static COLD float noise(u32 hash) {
    return -ptx::logarithm(-ptx::logarithm(1 - (hash | 1) * 0x1p-32));
  }

  const float temperature_;
  const u64 stream_;
};

// Each thread scores only its token with the highest bound, unless its next could still win.
DEVICE void draw_by_race(const DrawParams& p) {
  Passes passes(p);
  Block block;
  const Race race(own_rule(p));
  const float nothing = ptx::as_float(Race::kImpossible);
  float highest = nothing, next = nothing, logit = nothing;
  u32 leader = 0;
  passes.each_token([&](u32 bits, u32 column) {
    const float bound = race.bound(logit_of(bits), column);
    if (bound > highest) logit = logit_of(bits), leader = column;
    next = ptx::maximum(next, lesser(bound, highest));
    highest = ptx::maximum(highest, bound);
  });
  Entry own = race.entry(highest != highest ? highest : logit, leader);
  const u32 to_beat = block.min_threads(own.key);
  if (to_beat && is_possible(next) && Race::key_of_score(next) <= to_beat) {
    passes.each_token<2>([&](u32 bits, u32 column) {
      if (Race::key_of_score(race.bound(logit_of(bits), column)) > to_beat) return;
      const Entry other = race.entry(logit_of(bits), column);
      if (make_item(other.key, other.tie) < make_item(own.key, own.tie)) own = other;
    });
  }
  const Entry best = winner_of_row(own, passes, block);
  if (passes.team.leads())
    put_token(p, best.key && best.key < Race::kImpossible ? i32(best.column) : -1);
}
