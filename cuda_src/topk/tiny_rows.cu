// Selects from rows of some hundred scores at most, with a small k. A part of a warp finds each
// row's winners one by one, in rank order: each round finds the best element that ranks behind the
// last winner.
//
// In two steps, it first finds the k vectors with the best keys. Only those can hold a winner.
// A row with a lane for each column needs no rounds: each lane counts the keys ahead of its own.
#include "topk/slots.cuh"

constexpr u32 kVectors = VECTORS;  // to a lane; 0 for one column
constexpr bool kTwoSteps = TWO_STEPS;
constexpr u32 kLeastCounted = 8;  // lanes to a row, with one column each

// These parameters repeat the fields that every launch reads, so that those lie in two lines of the
// constant cache.
struct TinyParams {
  Strided<1> input, indices, values;
  u32 rows, columns, k, largest, folds;
  u32 lane_shift;  // a row has 2^lane_shift lanes, and no fewer than k
  u32 aligned;     // every row starts and ends on a vector boundary
  u32 by_rank;
  OnNan on_nan;
  Params all;
};

// The lanes that share a row.
class LaneGroup {
 public:
  DEVICE explicit LaneGroup(const TinyParams& p)
      : size(1 << p.lane_shift), member(lane() & (size - 1)) {}

  DEVICE u32 from_member(u32 x, u32 which) const {
    return ptx::from_lane(x, lane() - member + which);
  }

  // The place of the key whose rank is this lane's in the group. Key i has place(i) < 2^shift.
  //
  // An item is a key above a place, in one word. A 32-bit key is too long for that, so the item has
  // its distance from a base, up to a limit. Where the winners reach that, the base moves on.
  template <u32 kCount, class Place>
  DEVICE u32 winner(u32 k, const u32 (&keys)[kCount], u32 shift, Place place) const {
    return sized([&](auto lanes) {
      const u32 limit = ~0u >> shift, mine = ~0u >> (32 - size) << (lane() - member);
      u32 base = 0, winning_item = 0;
#pragma unroll 1
      for (u32 found = 0, rounds = k;; base += limit) {
        if (kKeyBits == 32) base += least_above(lanes, base, keys);
        u32 items[kCount], floor = 0;
#pragma unroll
        for (u32 i = 0; i < kCount; ++i)
          items[i] = (lesser(keys[i] - base, limit) << shift) + place(i);
#pragma unroll 1
        for (u32 round = 0; round < rounds; ++round) {
          floor += least_above(lanes, floor, items) + 1;
          if (round == member - found) winning_item = floor - 1;
        }
        const u32 beyond =
            kKeyBits == 32 ? ptx::ballot(member < k && winning_item >= limit << shift) : 0;
        if (!beyond) return winning_item & ((1 << shift) - 1);
        found = k - ptx::popcount(beyond & mine), rounds = ptx::warp_max(k - found);
      }
    });
  }

  const u32 size, member;

 private:
  template <u32 kSize>
  struct Lanes {};

  // Calls f with the size as a type, which takes the branches out of its loops.
  template <class F>
  DEVICE u32 sized(F f) const {
    return size == 32   ? f(Lanes<32>())
           : size == 16 ? f(Lanes<16>())
           : size == 8  ? f(Lanes<8>())
                        : f(Lanes<4>());
  }

  // By how much the least of the group's values from `floor` on is above that. The lower ones wrap
  // around, behind those.
  template <u32 kSize, u32 kCount>
  DEVICE u32 least_above(Lanes<kSize>, u32 floor, const u32 (&values)[kCount]) const {
    u32 chains[2] = {values[0] - floor, values[1] - floor};
#pragma unroll
    for (u32 i = 2; i < kCount; ++i) chains[i % 2] = lesser(chains[i % 2], values[i] - floor);
    u32 least = lesser(chains[0], chains[1]);
#pragma unroll
    for (u32 bit = 1; bit < (kSize == 32 ? 1 : kSize); bit *= 2) {
      const u32 across = kSize > 4 ? bit : bit & (size - 1);
      least = lesser(least, ptx::as_bits(ptx::across_lanes(ptx::as_float(least), across)));
    }
    return kSize == 32 ? ptx::warp_min(least) : least;
  }
};

// Vectors number(0) and on, as canonical scores. What lies beyond the row is kAbsent.
template <u32 kCount, class Number>
DEVICE void load(const TinyParams& p, const Bits* data, Vec (&scores)[kCount], Number number) {
  const Codec codec(p.largest);
  const auto column = [&](u32 i) { return number(i) * kPerVector; };
  if (p.aligned) {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      scores[i] = ptx::load_vector(
          reinterpret_cast<const Vec*>(data + lesser(column(i), p.columns - kPerVector)));
    }
    for_each(scores, [&](Vec& v) { v = codec.canonical(v); });
    return;
  }
#pragma unroll
  for (u32 i = 0; i < kCount; ++i) {
    Vec raw = {};
#pragma unroll
    for (u32 j = 0; j < kPerVector; ++j) {
      const u32 bits = ptx::load(data + lesser(column(i) + j, p.columns - 1));
      raw.word[j / kPerWord] |= bits << j % kPerWord * kKeyBits;
    }
    scores[i] = codec.canonical(raw);
  }
}

// Comparing floats saves making a key of each.
DEVICE u32 best_key_of(const Vec& scores) {
  if (kKeyBits < 32 || kNanLast) return best_key(each_word(scores, Codec::to_keys));
  const auto at = [&](u32 i) { return ptx::as_float(scores.word[i]); };
  return Codec::to_keys(
      ptx::as_bits(ptx::maximum(ptx::maximum(at(0), at(1)), ptx::maximum(at(2), at(3)))));
}

// The column of the winner whose rank is this lane's, among the group's vectors as far as they
// are below `columns`.
template <u32 kCount, class Number>
DEVICE u32 winning_column(const TinyParams& p, const Bits* data, LaneGroup group, u32 columns,
                          u32 shift, Number number) {
  Vec scores[kCount];
  load(p, data, scores, number);
  const auto column = [&](u32 i) { return number(i / kPerVector) * kPerVector + i % kPerVector; };
  u32 keys[kCount * kPerVector];
#pragma unroll
  for (u32 i = 0; i < kCount * kPerVector; ++i) {
    const u32 word = Codec::to_keys(scores[i / kPerVector].word[i % kPerVector / kPerWord]);
    keys[i] = column(i) < columns ? word >> i % kPerWord * kKeyBits & kAbsent : kAbsent;
  }
  return group.winner(p.k, keys, shift + ptx::highest_bit(kPerVector), column);
}

struct Winner {
  u32 column, bits;
  u32 rank;          // k or more if it is none
  bool follows_nan;  // or is one that ranks first
};

template <u32 kCount>
DEVICE Winner lane_winner(const TinyParams& p, const Bits* data, LaneGroup group) {
  const u32 shift = p.lane_shift + ptx::highest_bit(kCount);
  const auto number = [&](u32 i) { return i * group.size + group.member; };
  u32 column;
  if constexpr (kTwoSteps) {
    Vec scores[kCount];
    load(p, data, scores, number);
    u32 keys[kCount];
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      keys[i] = number(i) * kPerVector < p.columns ? best_key_of(scores[i]) : kAbsent;
    }
    const u32 chosen = group.winner(p.k, keys, shift, number);
    const u32 columns = group.member < p.k ? p.columns : 0;
    column = winning_column<1>(p, data, group, columns, shift, [&](u32) { return chosen; });
  } else {
    column = winning_column<kCount>(p, data, group, p.columns, shift, number);
  }
  const u32 bits = ptx::load(data + lesser(column, p.columns - 1));
  const u32 best = Codec(p.largest).keys(group.from_member(bits, 0)) & kAbsent;
  return {column, bits, group.member, best == kNanFirstKey};
}

DEVICE Winner counted_winner(const TinyParams& p, const Bits* data, LaneGroup group) {
  Winner winner = {group.member, ptx::load(data + lesser(group.member, p.columns - 1))};
  const u32 key =
      winner.column < p.columns ? Codec(p.largest).keys(winner.bits) & kAbsent : kAbsent;
#pragma unroll 1
  for (u32 first = 0; first < group.size; first += kLeastCounted) {
#pragma unroll
    for (u32 i = 0; i < kLeastCounted; ++i) {
      const u32 other = first + i, theirs = group.from_member(key, other);
      winner.rank += make_item(theirs, other) < make_item(key, winner.column);
      winner.follows_nan |= theirs == kNanFirstKey;
    }
  }
  return winner;
}

// A winner's place among its row's winners, in column order.
DEVICE u32 slot_by_column(const TinyParams& p, LaneGroup group, Winner winner) {
  if (kVectors == 0) {
    const u32 earlier = ptx::ballot(winner.rank < p.k) & lanes_below();
    return ptx::popcount(earlier >> (lane() - group.member));
  }
  u32 slot = 0;
#pragma unroll 1
  for (u32 other = 0; other < p.k; ++other)
    slot += group.from_member(winner.column, other) < winner.column;
  return slot;
}

BOUNDED_KERNEL(tiny_rows, TinyParams, kVectors ? 128 : 512, 1) {
  const LaneGroup group(p);
  const u32 row = (ptx::block() * ptx::threads() + ptx::thread()) >> p.lane_shift;
  const u32 read = lesser(row, p.rows - 1);
  const Bits* data = p.folds ? p.all.input_row<Bits>(read) : p.input.at<Bits>(read);
  await_inputs();
  const Winner winner = kVectors ? lane_winner<greater(kVectors, 1u)>(p, data, group)
                                 : counted_winner(p, data, group);
  const u32 slot = p.by_rank ? winner.rank : slot_by_column(p, group, winner);
  if (row >= p.rows || winner.rank >= p.k) return;
  if (finds_nan(p) && winner.follows_nan) {
    const Slots<Bits> slots(p.all, row);
    if (p.on_nan == OnNan::abort && slot == 0) slots.abort();
    return slots.put_mark(slot, slot ? p.all.index_fill : kNanMark,
                          slot ? p.all.value_fill : kNanBits);
  }
  if (p.indices.is_wide()) {
    ptx::store(p.indices.at<i64>(row) + slot, i64(winner.column));
  } else {
    ptx::store(p.indices.at<i32>(row) + slot, i32(winner.column));
  }
  if (p.values) ptx::store(p.values.at<Bits>(row) + slot, Bits(winner.bits));
}
