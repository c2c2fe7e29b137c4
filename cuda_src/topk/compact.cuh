// Lists a selection's winners in column order. See radix_select.cuh for what a `Held` is.
#pragma once

#include "common/block.cuh"

// A key's code is two bits: 2 if it is below the cut's key, 1 if equal, 0 if above.
constexpr u32 kTieBits = 0x55555555, kAheadBits = 0xaaaaaaaa;
constexpr u32 kPerCodeWord = 16 / kPerVector;  // vectors

// Some consecutive vectors of a Held.
struct Run {
  u32 first, count;
};

// A vector's codes, in column order. Clamping to key +- 1 leaves just that difference, for two
// 16-bit keys at a time.
DEVICE u32 compare(const Vec& keys, u32 key) {
  const u32 low = (greater(key, 1u) - 1) * kEach, high = (key + 1) * kEach;
  u32 code = high * (kPerWord == 2 ? 0x1111 : 0x55);
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    code -= min_keys(max_keys(keys.word[i], low), high) << (2 * kPerWord * i);
  }
  return kPerWord == 2 ? (code | code >> 14) & 0xffff : code;
}

// Appends the handles of the keys whose low bits are set in `marks`. If they are `dense`, testing
// every key is faster than finding each.
template <class Handle>
DEVICE void append_marked(u32 marks, u32 handle, bool dense, ptx::Cursor<Handle>& next) {
  if (!marks) return;
  if (dense) {
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      if (i == 8 && !(marks >> 16)) break;
      next.append_if(marks & 1u << 2 * i, handle + i);
    }
    return;
  }
  next.skip(ptx::popcount(marks));
  ptx::Cursor<Handle> slot = next;
#pragma unroll 1
  do {
    const u32 bit = ptx::highest_bit(marks);
    marks ^= 1u << bit;
    slot.prepend(handle + bit / 2);
  } while (marks);
}

// A rule for which of a block's ties win. Here, it is the first few.
struct FirstTies {
  u32 count;

  // How many win of those before number `tie`.
  DEVICE u32 won_before(u32 tie) const { return lesser(tie, count); }

  // The bits of `tied` that win, where the lowest is tie number `tie`.
  DEVICE u32 winners_among(u32 tied, u32 tie) const {
    if (tie >= count) return 0;
#pragma unroll 1
    for (u32 stop = tie + ptx::popcount(tied); stop > count; --stop) {
      tied ^= 1u << ptx::highest_bit(tied);
    }
    return tied;
  }
};

// A block's keys, compared with one key and counted in column order. Those equal to it are the
// ties, which are numbered from 0. The whole block takes part in every call.
template <class Held>
class Codes {
 public:
  using Handle = typename Held::Handle;

  DEVICE Codes(const Held& held, u32 key, Block& block)
      : held_(held), key_(key), run_(held.run(key)) {
#pragma unroll
    for (u32 i = 0; i < Held::kCodeWords; ++i) {
      words_[i] = i * kStep < run_.count ? held.code_word(run_, i * kStep, key) : 0;
    }
    u32 thread_counts = 0;
    each_word</* kAgain */ false>([&](u32 codes, u32) {
      thread_counts +=
          ptx::popcount(codes & kAheadBits) + (ptx::popcount(codes & kTieBits) << kTieShift);
    });
    dense_ = ptx::ballot(4 * (thread_counts & kAheadMask) > run_.count * Held::kKeysPerVector);
    sums_ = block.sum_threads(thread_counts);
  }

  DEVICE u32 ties() const { return sums_.total >> kTieShift; }
  DEVICE u32 ahead() const { return sums_.total & kAheadMask; }

  // Lists the handles of the ties. A barrier must follow.
  DEVICE void list_ties(Handle* handles) const {
    ptx::Cursor<Handle> next(handles, sums_.before >> kTieShift);
    each_word([&](u32 codes, u32 handle) { append_marked(codes & kTieBits, handle, false, next); });
  }

  // Lists the handles of the winners, and returns their number. Every key ahead wins, and the ties
  // that `rule` names: see FirstTies.
  template <class Rule>
  DEVICE u32 list_winners(const Rule& rule, Handle* winners) const {
    u32 tie = sums_.before >> kTieShift;
    ptx::Cursor<Handle> next(winners, (sums_.before & kAheadMask) + rule.won_before(tie));
    each_word([&](u32 codes, u32 handle) {
      u32 marks = codes >> 1 & kTieBits;
      if (const u32 tied = codes & kTieBits) {
        marks |= rule.winners_among(tied, tie);
        tie += ptx::popcount(tied);
      }
      append_marked(marks, handle, dense_, next);
    });
    const u32 count = ahead() + rule.won_before(ties());
    ptx::sync_block();
    return count;
  }

 private:
  static constexpr u32 kStep = 16 / Held::kKeysPerVector;                  // vectors to a word
  static constexpr u32 kTieShift = 14, kAheadMask = (1 << kTieShift) - 1;  // two counts in one sum

  // Calls f(codes, the first one's handle) for each of this thread's words.
  template <bool kAgain = true, class F>
  DEVICE void each_word(F f) const {
    const auto handle = [&](u32 at) { return (run_.first + at) * Held::kKeysPerVector; };
#pragma unroll
    for (u32 i = 0; i < Held::kCodeWords; ++i) f(words_[i], handle(i * kStep));
    if constexpr (Held::kHasMoreCodes) {
#pragma unroll 1
      for (u32 at = Held::kCodeWords * kStep; at < run_.count; at += kStep) {
        f(held_.further_code_word(run_, at, key_, kAgain), handle(at));
      }
    }
  }

  const Held& held_;
  const u32 key_;
  const Run run_;
  u32 words_[Held::kCodeWords];
  bool dense_;  // a thread of this warp has so many winners that testing every code is faster
  Sums sums_;
};

// Lists the handles of this block's winners in `winners`, ascending, and returns their number.
template <class Held>
DEVICE u32 compact(const Held& held, const Cut& cut, typename Held::Handle* winners, Block& block) {
  return Codes<Held>(held, cut.key, block).list_winners(FirstTies{cut.ties}, winners);
}
