// The schedule of sm90_paged.cu. It shares out tiles as schedule.cuh does, in a third of the time
// to the first load: a thread has one unit, and lists the block's item of it.
#pragma once

#include "arch/sm90a.cuh"
#include "score/schedule.cuh"

enum NamedBarrier : u32 { kConsuming, kScheduling, kRelayed };

// The schedule lies in shared memory. There are at most kMostUnits units, and starting on one costs
// a block as much as kStartTiles tiles.
template <u32 kMostUnits, u32 kTileKeys, u32 kStartTiles>
class PagedSchedule {
 public:
  // The columns, or the slots, that this thread's unit has to score.
  static DEVICE u32 unit_length(const ScoreParams& p) {
    if (ptx::thread() >= p.sequences * p.sequence_units) return 0;
    if (p.has_candidates()) return p.slots;
    const Item unit = Item::of_unit(p, ptx::thread());
    u32 length = 0, i = 0;
#pragma unroll 1
    do {
      length = greater(length, window_of(p, unit.sequence, unit.query + i).to);
    } while (++i < p.unit_queries);
    return length;
  }

  // The block's first `threads` threads call it with their unit_length. The barrier kScheduling
  // must come before `count` and `item`. `threads` is one warp, or else all of that barrier's
  // threads, since racecheck loses track of a barrier if some of its threads pass another first.
  DEVICE void make(const ScoreParams& p, u32 length, u32 threads) {
    const u32 tiles = divide_up(length, kTileKeys), weight = length ? kStartTiles + tiles : 0;
    const bool works = ptx::ballot(length);
    const u32 through = works ? inclusive_warp_sum(weight) : 0;
    if (lane() == 31) per_warp_[warp()] = through;
    if (ptx::thread() == 0) count_ = 0;
    threads == 32 ? ptx::sync_warp() : ptx::sync_warps(kScheduling, threads);
    if (!works) return;

    const u32 theirs = lane() < threads / 32 ? per_warp_[lane()] : 0;
    const u32 total = ptx::warp_sum(theirs), next = ptx::block() + 1;
    const u32 start = ptx::warp_sum(lane() < warp() ? theirs : 0) + through - tiles;
    const u32 from = ptx::multiply_high(total, ptx::block() * p.block_fraction);
    const u32 to =
        next == ptx::blocks() ? total : ptx::multiply_high(total, next * p.block_fraction);
    const u32 first = greater(from, start) - start, stop = greater(to, start) - start;
    if (first >= lesser(stop, tiles)) return;
    const Item unit = Item::of_unit(p, ptx::thread());
    items_[ptx::shared_add(&count_, 1)] = {unit.sequence, unit.query, first * kTileKeys,
                                           stop < tiles ? stop * kTileKeys : length};
  }

  // Whole warps must call `count` and `item`.
  DEVICE u32 count() const { return uniform(count_); }

  DEVICE Item item(u32 number) const {
    const Entry entry = items_[number];
    const u32 stop = uniform(entry.stop);
    return {entry.sequence, uniform(entry.query), {0, stop}, uniform(entry.first), stop};
  }

 private:
  struct alignas(16) Entry {
    u32 sequence, query, first, stop;
  };

  Entry items_[kMostUnits + 2];
  u32 per_warp_[32];
  u32 count_;
};
