// Puts a row's winners in rank order. An item is a key above a column, and items arrive in column
// order, so a stable sort by key alone is enough.
#pragma once

#include "block.cuh"

constexpr u32 kSortItems = 8;      // to a thread, at most
constexpr u32 kDirectSort = 128;  // up to here, counting the better items beats radix passes

DEVICE u64 make_item(u32 key, u32 column) { return u64(key) << 32 | column; }
DEVICE u32 key_of(u64 item) { return item >> 32; }
DEVICE u32 column_of(u64 item) { return u32(item); }

DEVICE u64* sort_items(const Params& p) { return shared_at<u64>(p.items_at); }

// The lanes among `lanes` whose digit equals this one's.
DEVICE u32 lanes_with(u32 digit, u32 lanes) {
#pragma unroll
  for (u32 bit = 1; bit < kBins; bit *= 2) {
    const u32 set = ptx::ballot(digit & bit);
    lanes &= digit & bit ? set : ~set;
  }
  return lanes;
}

// One warp turns each warp's digit counts into the earlier warps', and fills the last row with
// each digit's first slot. Counters are added two to a word; none exceeds k.
DEVICE void accumulate_counters(u16* counters, u32 warps) {
  Vec* column = reinterpret_cast<Vec*>(counters) + lane();
  Vec sum = {};
#pragma unroll 4
  for (u32 w = 0; w < warps; ++w) {
    const Vec counts = column[32 * w];
    column[32 * w] = sum;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) sum.word[i] += counts.word[i];
  }
  const u32 both = sum.word[0] + sum.word[1] + sum.word[2] + sum.word[3];
  const u32 total = (both & 0xffff) + (both >> 16);
  u32 slot = inclusive_warp_sum(total) - total;
  Vec starts;
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 second = slot + (sum.word[i] & 0xffff);
    starts.word[i] = slot | second << 16;
    slot = second + (sum.word[i] >> 16);
  }
  column[32 * warps] = starts;
}

// Leaves fetch(0) to fetch(count - 1), whose keys are at most `worst`, sorted in sort_items. All
// are fetched before anything is written, so the sort may reuse the memory that they come from.
template <class Fetch>
DEVICE void sort(const Params& p, u32 count, u32 worst, Block& block, Fetch fetch) {
  u64* items = sort_items(p);
  const u32 each = divide_up(count, ptx::threads()), first = warp() * 32 * each + lane();
  const u32 warps = divide_up(count, 32 * each);
  u64 mine[kSortItems] = {};
  const auto each_item = [&](auto f) {
#pragma unroll
    for (u32 i = 0; i < kSortItems; ++i) {
      if (i >= each) break;
      if (first + 32 * i < count) f(i, first + 32 * i);
    }
  };

  u32 best = kAbsent;
  each_item([&](u32 i, u32 place) { mine[i] = fetch(place); });
  each_item([&](u32 i, u32) { best = lesser(best, key_of(mine[i])); });
  best = block.min_threads(best);

  if (count <= lesser(kDirectSort, ptx::threads())) {
    if (first < count) items[first] = mine[0];
    ptx::sync_block();
    u32 rank = 0;
    if (first < count) {
#pragma unroll 8
      for (u32 other = 0; other < count; ++other) rank += items[other] < mine[0];
    }
    ptx::sync_block();
    if (first < count) items[rank] = mine[0];
    ptx::sync_block();
    return;
  }

  // Least significant byte first, over just the bytes in which the keys can differ.
  u16* counters = shared_at<u16>(p.counters_at);  // a row for each warp, and one for all
  u16* own = counters + warp() * kBins;
  for (u32 shift = 0;; shift += 8) {
    const auto digit_of = [&](u32 i) { return (key_of(mine[i]) - best) >> shift & (kBins - 1); };
    u32 ranks[kSortItems] = {};
    if (warp() < warps) {
      reinterpret_cast<Vec*>(own)[lane()] = Vec{};
#pragma unroll
      for (u32 i = 0; i < kSortItems; ++i) {
        if (i >= each) break;
        const bool present = first + 32 * i < count;
        const u32 digit = digit_of(i), same = lanes_with(digit, ptx::ballot(present));
        ptx::sync_warp();
        ranks[i] = own[digit] + ptx::popcount(same & lanes_below());
        ptx::sync_warp();
        if (same >> lane() == 1) own[digit] = ranks[i] + 1;
      }
    }
    ptx::sync_block();
    if (warp() == 0) accumulate_counters(counters, warps);
    ptx::sync_block();
    each_item([&](u32 i, u32) {
      const u32 digit = digit_of(i);
      items[counters[warps * kBins + digit] + own[digit] + ranks[i]] = mine[i];
    });
    ptx::sync_block();
    if ((worst - best) >> shift < kBins) return;
    each_item([&](u32 i, u32 place) { mine[i] = items[place]; });
  }
}
