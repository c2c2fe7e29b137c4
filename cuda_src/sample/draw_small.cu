// What draw.cu does, for vocabularies of up to 4096 tokens, without sorting them.
//
// A block holds a row's keys and weights in registers. It finds the token at a place in the ranked
// mass by bisection: each round adds up the tokens that rank ahead of a pivot. A draw with no
// filter can first try that with float32 weights, which cost half as much and nearly always settle
// it.
#include "sample/outcome.cuh"

constexpr u32 kTokens = TOKENS;  // to a thread
constexpr u32 kColumnBits = 12;
static_assert(kMaxK <= 1 << kColumnBits);

struct Tally {
  u64 mass;
  u32 count;
};

constexpr Token kNoToken = {~0ull};

// The whole block calls every function. A `rank` is a key directly above a column.
class SmallRow {
 public:
  // Starts the loads. Beyond the row's end, logits are -inf, and so they rank behind all others.
  DEVICE explicit SmallRow(const DrawParams& p)
      : logits_(p.input_row<Bits>(ptx::block())), columns_(p.columns) {
    constexpr u32 kMinusInfinity =
        kDtype == Dtype::float16 ? 0xfc00 : 0xff800000 >> (32 - kKeyBits);
    const Bits* start = ptx::computed_once(logits_ + first_);
    const i32 left = columns_ - first_;
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) {
      keys_[i] = i32(32 * i) < left ? ptx::load(start + 32 * i) : kMinusInfinity;
    }
  }

  // Makes the keys, and gives the best logit. It is a barrier.
  DEVICE float best() {
    u32 best = kAbsent, worst = 0;
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) {
      keys_[i] = key_for(keys_[i]);
      best = lesser(best, keys_[i]), worst = greater(worst, keys_[i]);
    }
    const Vec warps = share({{ptx::warp_min(best), ptx::warp_min(~worst)}}, ~0u);
    best_ = ptx::warp_min(warps.word[0]), worst_ = ~ptx::warp_min(warps.word[1]);
    return Codec::value(best_);
  }

  // Weighs the tokens, and gives their mass.
  DEVICE u64 weigh(const Scale& scale, float temperature) {
    floor_ = scale.best() - kWeightlessGap * temperature;
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) {
      const u64 weight = scale(Codec::value(keys_[i]));
      high_[i] = weight >> kLowBits, low_[i] = (weight & kLowMask) + kCounted;
    }
    return mass_ = tally([](u32) { return true; }).mass;
  }

  DEVICE u64 mass_of_at_least(u64 least) {
    const u32 high = least >> kLowBits, low = (least & kLowMask) + kCounted;
    return tally([&](u32 i) { return high_[i] >= high + (low_[i] < low); }).mass;
  }

  // The token that spans a place in the mass, or else among the tokens.
  DEVICE Token find(const Scale& scale, u64 place, bool by_count) {
    u64 from = u64(best_) << kColumnBits, to = (u64(worst_) << kColumnBits) + columns_;
    const auto measure = [&](const Tally& sums) { return by_count ? sums.count : sums.mass; };
    Tally before = {}, through = {mass_, columns_};
#pragma unroll 1
    for (u32 round = 0; through.count - before.count > kFinalists; ++round) {
      const float share = ptx::divide(place - measure(before), measure(through) - measure(before));
      const u64 middle = pivot(from, to, share, round), bound = thread_bound(middle);
      const Tally ahead = tally([&](u32 i) { return is_ahead(i, bound); });
      if (measure(ahead) <= place) {
        from = middle, before = ahead;
      } else {
        to = middle, through = ahead;
      }
    }
    from = thread_bound(from), to = thread_bound(to);
    const auto is_finalist = [&](u32 i) { return !is_ahead(i, from) & is_ahead(i, to); };
    return among_finalists(scale, is_finalist, before, [&](Tally ahead, u64 weight) {
      return by_count ? ahead.count == place : place - ahead.mass < weight;
    });
  }

  // The token that `find` gives at the share `uniform` of the whole mass, or else kNoToken.
  //
  // Masses are in units of 2^kLowBits here. A thread's sum is rounded by under one unit. The
  // weights and the sums have relative errors that add up to under 2^-17.5 of the whole mass, since
  // the mean weight is at most 12 powers of two below the best. So a token is the right one if the
  // place lies further than `margin` from both of its ends.
  DEVICE Token find_roughly(const Scale& scale, float temperature, double uniform) {
    constexpr float kBest = 39 - kLowBits;  // the best token's exponent: see Scale::of_best
    const float factor = ptx::quotient(-1.44269504f, bounded(temperature));
    float exponents[kTokens], weights[kTokens];
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) {
      exponents[i] = ptx::fused(gap(scale.best(), Codec::value(keys_[i])), factor, kBest);
      weights[i] = ptx::rough_exp2(exponents[i]);
    }
    const auto mass_above = [&](float exponent) {
      float thread_mass = 0;
#pragma unroll
      for (u32 i = 0; i < kTokens; ++i) {
        if (exponents[i] > exponent) thread_mass += weights[i];
      }
      const u32 sum = ptx::warp_sum(ptx::saturated(thread_mass));
      return ptx::threads() > 32 ? ptx::warp_sum(share({{sum}}, 0).word[0]) : sum;
    };
    const u32 whole = mass_above(-kBest), place = uniform * whole;
    const u32 margin = (whole >> 17) + ptx::threads() + 2;

    // The tokens below `low` cannot make up the mass behind the place.
    float high = kBest, low = ptx::rough_log2(ptx::divide(whole - place, columns_));
    u32 before = 0, through = whole;
#pragma unroll 1
    for (u32 round = 0; through - before > kFinalists * ptx::rough_exp2(low); ++round) {
      if (round == kRoughRounds) return kNoToken;
      const float part = 0.125f + 0.75f * ptx::divide(place - before, through - before);
      const float middle = high + part * (low - high);
      if (const u32 ahead = mass_above(middle); ahead <= place) {
        high = middle, before = ahead;
      } else {
        low = middle, through = ahead;
      }
    }
    const auto is_finalist = [&](u32 i) { return (exponents[i] > low) & (exponents[i] <= high); };
    const u64 first = u64(place) << kLowBits, room = u64(margin) << kLowBits;
    return among_finalists(
        scale, is_finalist, {u64(before) << kLowBits}, [&](Tally ahead, u64 weight) {
          return ahead.mass + room <= first && first + room < ahead.mass + weight;
        });
  }

 private:
  // A weight is held in two parts, whose sums over a row fit in 32 bits. Far above the low part is
  // a 1, so that a thread counts its tokens as it adds them.
  static constexpr u32 kLowBits = 20, kLowMask = (1 << kLowBits) - 1, kCounted = 1 << 27;
  static constexpr u32 kFinalists = 16;
  static constexpr u32 kRoundsByValue = 16;  // after those, 44 rounds by rank are enough
  static constexpr u32 kRoughRounds = 10;    // many equal logits would never come apart

  // is_ahead and thread_bound count columns from this thread's first, which spares each token an
  // addition.
  DEVICE bool is_ahead(u32 i, u64 bound) const { return make_item(keys_[i], 32 * i) < bound; }
  DEVICE u64 thread_bound(u64 rank) const {
    return make_item(rank >> kColumnBits, greater(u32(rank) % (1 << kColumnBits), first_) - first_);
  }

  // A rank strictly between two others, of which `share` is ahead of the place. Interpolating
  // between their logits takes 6 rounds for 4096 normal ones, where halving takes 9.
  DEVICE u64 pivot(u64 from, u64 to, float share, u32 round) const {
    const float last = greater(floor_, Codec::value((to - 1) >> kColumnBits));
    const float part = 0.125f + 0.75f * share;
    const float logit = (1 - part) * Codec::value(from >> kColumnBits) + part * last;
    const u32 bits = kDtype == Dtype::float16 ? ptx::pack_halves_toward_zero(logit, 0)
                                              : ptx::as_bits(logit) >> (32 - kKeyBits);
    const u64 by_value = u64(key_for(bits)) << kColumnBits;
    return round < kRoundsByValue && from < by_value && by_value < to ? by_value : (from + to) / 2;
  }

  // Lane w gets the note of warp w. It is a barrier.
  DEVICE Vec share(const Vec& note, u32 absent) {
    Vec* notes = sample_header().warps + 16 * (turn_ ^= 1);
    if (lane() == 0) notes[warp()] = note;
    ptx::sync_block();
    return lane() < ptx::threads() / 32 ? notes[lane()] : Vec{{absent, absent, absent}};
  }

  template <class Counts>
  DEVICE Tally tally(Counts counts) {
    u32 high = 0, low = 0;
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) {
      if (counts(i)) high += high_[i], low += low_[i];
    }
    const auto over_lanes = [](const Vec& v) {
      return Vec{{ptx::warp_sum(v.word[0]), ptx::warp_sum(v.word[1]), ptx::warp_sum(v.word[2])}};
    };
    Vec sums = over_lanes({{high, low % kCounted, low / kCounted}});
    if (ptx::threads() > 32) sums = over_lanes(share(sums, 0));
    return {(u64(sums.word[0]) << kLowBits) + sums.word[1], sums.word[2]};
  }

  // Lists the columns of the finalists, which follow the tokens `before`. In each warp, a lane then
  // ranks one. Gives the one for which spans(the tokens ahead of it, its weight), if there is one.
  template <class IsFinalist, class Spans>
  DEVICE Token among_finalists(const Scale& scale, IsFinalist is_finalist, Tally before,
                               Spans spans) {
    u32 marks = 0, *list = header().bins + (1 + finds_) * 32, *listed = header().bins + finds_;
    ++finds_;
#pragma unroll
    for (u32 i = 0; i < kTokens; ++i) marks |= u32(is_finalist(i)) << i;
#pragma unroll 1
    for (u32 i; marks; marks ^= 1 << i) {
      i = ptx::highest_bit(marks);
      if (const u32 slot = ptx::shared_add(listed, 1); slot < 32) list[slot] = first_ + 32 * i;
    }
    ptx::sync_block();

    const u32 count = *listed;
    if (count == 0 || count > 32) return kNoToken;
    const u32 column = list[lesser(lane(), count - 1)];
    const u32 bits = ptx::load(logits_ + column);
    const u64 item = make_item(key_for(bits), column), weight = scale(logit_of(bits));
    const auto from_lane = [](u64 x, u32 i) {
      return u64(ptx::from_lane(u32(x >> 32), i)) << 32 | ptx::from_lane(u32(x), i);
    };
#pragma unroll 2
    for (u32 i = 0; i < count; ++i) {
      const u64 theirs = from_lane(weight, i);
      if (from_lane(item, i) < item) before.mass += theirs, ++before.count;
    }
    const u32 winners = ptx::ballot(spans(before, weight)), winner = ptx::highest_bit(winners | 1);
    if (!winners) return kNoToken;
    return {from_lane(item, winner), from_lane(before.mass + weight, winner)};
  }

  const Bits* const logits_;
  const u32 columns_, first_ = warp() * 32 * kTokens + lane();
  u32 keys_[kTokens], high_[kTokens], low_[kTokens];
  u32 best_, worst_;  // keys
  float floor_;       // no logit below it has any weight
  u64 mass_;
  u32 turn_ = 0, finds_ = 0;
};

BOUNDED_KERNEL(draw_small, DrawParams, kMaxK / kTokens, kTokens / 8 + 1) {
  ptx::check_shared_memory();
  if (ptx::thread() < 4) header().bins[ptx::thread()] = 0;  // a row takes at most three finds
  await_inputs();
  SmallRow row(p);
  if (const u32 name = ptx::thread(); name < kSettings) {
    sample_header().settings[name] = p.setting(name, ptx::block());
  }
  const float best = row.best();
  if (!is_possible(best)) return put_nothing(p);

  const Rule rule = row_rule(p);
  const Scale scale(best, rule.temperature(), p.columns);
  if (p.tries_roughly && rule.k() == p.columns && !rule.has_top_p() && !rule.has_min_p()) {
    const u64 item = row.find_roughly(scale, rule.temperature(), rule.uniform(0)).item;
    if (item != kNoToken.item) return put_token(p, column_of(item));
  }
  const u64 whole = row.weigh(scale, rule.temperature()),
            least = rule.least_weight(scale.of_best());
  const Token last =
      rule.k() < p.columns ? row.find(scale, rule.k() - 1, true) : Token{~0ull, whole};
  // Both top_k and min_p keep the tokens up to some rank.
  const u64 mass = least ? lesser(last.through, row.mass_of_at_least(least)) : last.through;
  const u64 base = p.order == FilterOrder::joint         ? whole
                   : p.order == FilterOrder::min_p_first ? mass
                                                         : last.through;
  conclude(p, {last.item, least, mass, best, rule.temperature()}, base,
           [&](u64 place) { return row.find(scale, place, false); });
}
