// Decides among the finalists: the elements in the k-th's bin of a wide histogram.
#pragma once

#include "topk/compact.cuh"
#include "topk/crowded_bin.cuh"

// The finalists are the ties of a Codes. The whole block judges them with `rank` or `select`, and
// then this is a rule for Codes::list_winners, as FirstTies is.
class Finalists {
 public:
  // The most in a whole group. A bin's size is exact up to kCountCeiling less the largest k.
  static constexpr u32 kMost = kWideBins / 8 * 3;
  // The most to rank, which takes time in proportion to the square. On an H100, 6 rows of 128K
  // float32 take 6.0 microseconds, and 7.9 with 8.
  static constexpr u32 kFew = 128;

  // `room` is the histogram's memory, which is free once the bin is found.
  DEVICE Finalists(const Bin& bin, u32* room, const BlockGroup& group, Cluster& cluster)
      : bin_(bin), room_(*reinterpret_cast<Room*>(room)), group_(group), cluster_(cluster) {}

  // NaN that is refused has swamped its bin, but NaN that is skipped has not.
  template <u32 kMostRanked = kFew>
  static DEVICE bool can_rank(const Bin& bin) {
    return bin.size <= kMostRanked && !(kExtended && bin.index == kNanBin);
  }

  // Each finalist counts those that are ahead of it. If they are few, every block of a group does
  // that for all of them, which is faster than exchanging the verdicts. With kOnlyOwn, it judges
  // just its own, and earlier() is not known. earlier_within() says how many finalists the earlier
  // blocks have; it is called as late as can be.
  template <u32 kMostRanked = kFew, bool kOnlyOwn = false, class Held, class Earlier>
  DEVICE void rank(const Held& held, const Codes<Held>& codes, Earlier earlier_within) {
    static_assert(kMostRanked <= lesser(kThreads, 256u));
    constexpr u32 kPadding = kOnlyOwn ? 128 : 32;  // at least what a warp reads at once
    const bool shared = group_.is_shared();
    const u32 thread = ptx::thread(), size = bin_.size;
    u32* entries = shared ? cluster_.list(1) : room_.keys;
    codes.list_ties(room_.handles);
    if (const u32 i = thread - (kThreads - kPadding); i < kPadding) {
      entries[size + i] = ~0u;
      if (i < 32) room_.verdicts[i] = {};
    }
    ptx::sync_block();

    if (thread < (shared ? codes.ties() : size))
      room_.keys[thread] = held.key(room_.handles[thread]);
    const u32 earlier = earlier_within();
    ptx::sync_block();
    if (shared) {
      cluster_.all_gather(entries, codes.ties(), earlier, size,
                          [&](u32 i) { return room_.keys[i]; });
    }

    // A warp takes 2^shift finalists at a time, and so has 32 >> shift lanes for each.
    const u32 count = kOnlyOwn ? codes.ties() : size;
    const u32 shift = kOnlyOwn ? lesser(ptx::highest_bit(2 * count / kWarps | 1), 3u) : 3;
    const u32 part = lane() >> shift, step = 128 >> shift;
#pragma unroll 1
    for (u32 at = warp() << shift; at < count + kOnlyOwn; at += kWarps << shift) {
      if (shared) cluster_.await_gathered();
      const u32 number = kOnlyOwn * earlier + at + lane() - (part << shift), key = entries[number];
      const Vec* others = reinterpret_cast<const Vec*>(entries) + part;
      // A tie goes to the lower number. The four that this lane reads have kFirst and the next, and
      // its own number moves down instead, so that theirs are constants.
      constexpr u32 kFirst = kMostRanked + kPadding;
      u32 tie_rank = kFirst + number - 4 * part, ahead = 0;
#pragma unroll 1
      for (u32 i = 0; i < size; i += step, others += step / 4, tie_rank -= step) {
        const Vec four = *others;
#pragma unroll
        for (u32 j = 0; j < 4; ++j) {
          ahead = ptx::add_if_below(ahead, make_item(four.word[j], kFirst + j),
                                    make_item(key, tie_rank));
        }
      }
#pragma unroll
      for (u32 bit = 16; bit > 0; bit /= 2) {
        if (bit >> shift) ahead += ptx::from_lane(ahead, lane() ^ bit);
      }
      // Beyond `count`, a verdict is never read.
      const u32 wins = ptx::ballot(ahead < bin_.rank) & ~(~0u << (1 << shift));
      Verdict& verdict = room_.verdicts[lane()];
      ptx::shared_add(lane() == at / 32 ? &verdict.wins : &verdict.before,
                      lane() == at / 32  ? wins << at % 32
                      : lane() > at / 32 ? ptx::popcount(wins)
                                         : 0);
      if (!kOnlyOwn && 8 * kWarps >= kMostRanked) break;
    }
    ptx::sync_block();
    if (shared && !kOnlyOwn) first_ = earlier, earlier_ = uncounted_ = won_before(0);
  }

  // Judges finalists that are too many for `rank`, by a radix select.
  template <class Held>
  DEVICE void select(const Held& held, const Codes<Held>& codes, Block& block) {
    codes.list_ties(room_.handles);
    ptx::sync_block();
    count_ = codes.ties();
#pragma unroll 1
    for (u32 i = ptx::thread(); i < count_; i += kThreads)
      room_.keys[i] = held.key(room_.handles[i]);
    const KeyRange range = range_of_finalists(*this, bin_, group_, cluster_, block);
    const Cut cut = select_in_bin<6>(*this, bin_, range, room_.counters, group_, cluster_);
    earlier_ = cut.first_slot;

    u32 counts = 0;  // of the keys so far that are ahead of the cut, and above that, of those at it
#pragma unroll 1
    for (u32 i = ptx::thread(); i - ptx::thread() <= count_; i += kThreads) {
      const u32 key = i < count_ ? room_.keys[i] : kAbsent;
      const u32 ahead = ptx::ballot(key < cut.key), tied = ptx::ballot(key == cut.key);
      const Sums sums = block.sum_warps(ptx::popcount(ahead) | ptx::popcount(tied) << 16);
      const u32 before = counts + sums.before;
      const u32 tie = (before >> 16) + ptx::popcount(tied & lanes_below());
      const u32 wins = ahead | ptx::ballot(key == cut.key && tie < cut.ties);
      if (lane() == 0) room_.verdicts[i / 32] = {wins, (before & 0xffff) + lesser(tie, cut.ties)};
      counts += sums.total;
    }
    ptx::sync_block();
  }

  // How many finalists win in the group's earlier blocks.
  DEVICE u32 earlier() const { return earlier_; }

  DEVICE u32 won_before(u32 tie) const {
    tie += first_;
    const Verdict verdict = room_.verdicts[tie / 32];
    return verdict.before + ptx::popcount(verdict.wins & ~(~0u << tie % 32)) - uncounted_;
  }

  DEVICE u32 winners_among(u32 tied, u32 tie) const {
    tie += first_;
    const Verdict* verdicts = room_.verdicts + tie / 32;
    u32 wins = ptx::bits_from(verdicts[0].wins, verdicts[1].wins, tie) & 0xffff, marks = 0;
    if (wins == 0xffff) return tied;
#pragma unroll 1
    do {
      const u32 lowest = tied & (0 - tied);
      marks |= wins & 1 ? lowest : 0;
      tied ^= lowest, wins >>= 1;
    } while (tied && wins);
    return marks;
  }

  // This block's keys, for the radix select.
  template <class F>
  DEVICE void each_key(u32, F f) const {
#pragma unroll 1
    for (u32 i = ptx::thread(); i < count_; i += kThreads) f(room_.keys[i], true);
  }

 private:
  // The outcome for 32 finalists: a bit for each that wins, and the number of winners before them.
  struct alignas(8) Verdict {
    u32 wins, before;
  };

  struct Room {
    u32 keys[kMost];
    u32 handles[kMost];
    u32 counters[66];
    Verdict verdicts[(kMost + kThreads) / 32 + 2];
  };
  static_assert(sizeof(Room) <= kWideBins * sizeof(u32));

  const Bin bin_;
  Room& room_;
  const BlockGroup& group_;
  Cluster& cluster_;
  u32 count_ = 0, earlier_ = 0;
  u32 first_ = 0, uncounted_ = 0;  // the verdicts before this block's, and the winners among those
};
