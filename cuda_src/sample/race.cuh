// Draws whose token is the best by some score: the logit alone, or with noise.
#pragma once

#include "sample/outcome.cuh"

// The lowest key wins, then the lowest tie.
struct Entry {
  u32 key, tie, column;
  u32 rival;  // no token that was passed over has a lower key
};

DEVICE Entry winner_of_row(const Entry& entry, Passes& passes) {
  const auto over_lanes = [](const Vec& v) {
    const Entry each = {v.word[0], v.word[1], v.word[2], v.word[3]};
    const u32 key = ptx::warp_min(each.key), tie = ptx::warp_min(each.key == key ? each.tie : ~0u);
    const u32 column = ptx::warp_min(each.key == key && each.tie == tie ? each.column : ~0u);
    return Vec{{key, tie, column, ptx::warp_min(each.rival)}};
  };
  Vec best = over_lanes({{entry.key, entry.tie, entry.column, entry.rival}});
  Vec* warps = sample_header().warps;
  if (lane() == 0) warps[warp()] = best;
  ptx::sync_block();
  best = over_lanes(lane() < ptx::threads() / 32 ? warps[lane()] : best);
  const Vec theirs = passes.trade(best, ~0u);
  if (kClustered) best = over_lanes(theirs);
  return {best.word[0], best.word[1], best.word[2], best.word[3]};
}

DEVICE void draw_best(const DrawParams& p) {
  Passes passes(p);
  u64 best_item = ~0ull;
  passes.each_token([&](u32 bits, u32 column) {
    best_item = lesser(best_item, make_item(key_for(bits), column));
  });
  Passes::await_open();
  const Entry best = winner_of_row({key_of(best_item), 0, column_of(best_item), 0}, passes);
  if (!passes.group.leads() || warp() > 0) return;
  if (p.columns == 0 || !is_possible(Codec::value(best.key))) return put_nothing(p);
  if (p.source != Source::none) return put_token(p, best.column);
  const Scale scale(Codec::value(best.key), 1, p.columns);
  put_kept(p, {make_item(best.key, best.column), 0, scale.of_best(), scale.best(),
               row_rule(p).temperature()});
}

// The Gumbel-max trick: the best of logit + temperature * noise is a draw from the softmax, among
// any set of tokens. A token's noise is -log(-log(1 - v)), and v is a hash of its column, in (0,
// 1).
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

  // A key that is lower for a better score, and 0 for NaN.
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

// Whether a token passes the filters.
enum class Verdict : u32 { kept, unsure, dropped };

// One thread's part of the race. It scores only the token with the highest bound, unless the next
// highest could still win.
class Heat {
 public:
  DEVICE explicit Heat(const Rule& rule) : race_(rule) {}

  DEVICE void enter(u32 bits, u32 column) {
    const float bound = race_.bound(logit_of(bits), column);
    if (bound > highest_) bits_ = bits, leader_ = column;
    next_ = ptx::maximum(next_, lesser(bound, highest_));
    highest_ = ptx::maximum(highest_, bound);
  }

  struct Result {
    i32 token;  // -1 for a NaN, or if none is possible
    bool unsure;
  };

  // The row's winner, among the tokens that judge(bits, column) does not drop.
  template <class Judge>
  DEVICE Result result(Passes& passes, Judge judge) const {
    Entry entry = {highest_ != highest_ ? 0 : Race::kImpossible, 0, 0, Race::key_of_score(next_)};
    const auto consider = [&](u32 bits, u32 column) {
      const Verdict verdict = judge(bits, column);
      if (verdict == Verdict::dropped) return;
      const u32 key = Race::key_of_score(race_.score(logit_of(bits), column));
      if (make_item(key, race_.hash(column)) < make_item(entry.key, entry.tie))
        entry = {key, race_.hash(column), column | u32(verdict) << 31, entry.rival};
    };
    if (is_possible(highest_)) consider(bits_, leader_);
#pragma unroll 1
    while (true) {
      const Entry best = winner_of_row(entry, passes);
      const u32 to_beat = lesser(best.key, Race::kImpossible - 1);
      if (best.key == 0 || best.rival > to_beat)
        return {best.key == 0 || best.key > to_beat ? -1 : i32(best.column << 1 >> 1),
                i32(best.column) < 0};
      if (entry.rival <= to_beat) {
        passes.each_token<2>([&](u32 bits, u32 column) {
          const u32 bound = Race::key_of_score(race_.bound(logit_of(bits), column));
          if (bound <= lesser(to_beat, entry.key)) consider(bits, column);
        });
      }
      entry.rival = ~0u;
    }
  }

 private:
  const Race race_;
  float highest_ = ptx::as_float(Race::kImpossible), next_ = highest_;
  u32 bits_ = 0, leader_ = 0;
};

DEVICE void draw_unfiltered(const DrawParams& p) {
  Passes passes(p);
  Heat heat(row_rule(p));
  passes.each_token([&](u32 bits, u32 column) { heat.enter(bits, column); });
  Passes::await_open();
  const i32 token = heat.result(passes, [](u32, u32) { return Verdict::kept; }).token;
  if (passes.group.leads()) put_token(p, token);
}
