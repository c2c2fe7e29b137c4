// Puts a row's winners in rank order. Items as a rule arrive in
// column order, and then a stable sort by key alone is enough.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

constexpr u32 kSortItems = SORT_ITEMS;  // to a thread, at most
// Beyond this, comparing within a bucket loses to radix passes. On an H100, the sorted top 2048 of
// 6 rows of 128K float32 take 10.5 microseconds, and 14.2 with 1.
constexpr u32 kCrowdedBucket = 48;

DEVICE u64 swap_halves(u64 item) { return item << 32 | item >> 32; }

DEVICE u64* sort_items(const Params& p) { return shared_at<u64>(p.plan.items_at); }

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

class Sorter {
 public:
  DEVICE Sorter(const Params& p, u32 count)
      : Sorter(sort_items(p), shared_at<u32>(p.plan.counters_at), count) {}

  DEVICE Sorter(u64* items, u32* counters, u32 count)
      : items_(items),
        counters_(counters),
        count_(count),
        each_(divide_up(count, ptx::threads())),
        first_(warp() * 32 * each_ + lane()) {}

  // Leaves fetch(0) to fetch(count - 1) sorted in the items. All are fetched before anything is
  // written, so the sort may reuse the memory that they come from. No key is above `worst`, which
  // is kAbsent if the selection did not find it.
  template <bool kInOrder = true, class Fetch>
  DEVICE void sort(u32 worst, Block& block, Fetch fetch) {
    each_item([&](u32 i, u32 place) { mine_[i] = fetch(place); });
    each_item([&](u32 i, u32) { best_ = lesser(best_, key_of(mine_[i])); });
    best_ = block.min_threads(best_);
    if (FIXED_THREADS && worst == kAbsent) {
      u32 inverse = ~0u;
      each_item([&](u32 i, u32) { inverse = lesser(inverse, ~key_of(mine_[i])); });
      worst = ~block.min_threads(inverse);
    }
    if (sort_by_buckets(worst - best_, block)) return;
#pragma unroll 1
    for (bool by_key = kInOrder;; by_key = true) {
      if (!kInOrder) each_item([&](u32 i, u32) { mine_[i] = swap_halves(mine_[i]); });
      sort_by_digits(by_key ? best_ : 0, by_key ? worst - best_ : ~0u);
      if (by_key) return;
      each_item([&](u32 i, u32 place) { mine_[i] = items_[place]; });
    }
  }

 private:
  template <class F>
  DEVICE void each_item(F f) const {
#pragma unroll
    for (u32 i = 0; i < kSortItems; ++i) {
      if (i >= each_) break;
      if (first_ + 32 * i < count_) f(i, first_ + 32 * i);
    }
  }

  // Spreads the items over about as many buckets of equal width, then ranks each within its own.
  // Gives up, with the items still in hand, if ties or outliers crowd a bucket.
  DEVICE bool sort_by_buckets(u32 span, Block& block) const {
    u64* items = items_;
    u32* starts = counters_;
    const u32 run = each_ | 1, buckets = run * ptx::threads();  // odd, to spread over the banks
    u32* thread_starts = starts + run * ptx::thread();
    // The span is scaled to 32 bits, so that the best key's bucket is 0 and the worst's under
    // `buckets`.
    const u32 scale = 31 - ptx::highest_bit(span | 1);
    const u32 factor = (buckets << 16) / ((span << scale >> 16 | 0x8000) + 1);
    const auto bucket_of = [&](u32 i) {
      return ptx::multiply_high((key_of(mine_[i]) - best_) << scale, factor);
    };

#pragma unroll 1
    for (u32 i = 0; i < run; ++i) thread_starts[i] = 0;
    ptx::sync_block();
    u32 places[kSortItems] = {};
    each_item([&](u32 i, u32) { places[i] = ptx::shared_add(starts + bucket_of(i), 1); });
    ptx::sync_block();

    constexpr u32 kCrowded = 1 << 16;  // counted above the items, in the same sum
    u32 sum = 0;
#pragma unroll 1
    for (u32 i = 0; i < run; ++i)
      sum += thread_starts[i] + (thread_starts[i] > kCrowdedBucket ? kCrowded : 0);
    const Sums sums = block.sum_threads(sum);
    if (sums.total >= kCrowded) return false;
    // A bucket's start and size share a word.
#pragma unroll 1
    for (u32 i = 0, start = sums.before; i < run; ++i) {
      const u32 size = thread_starts[i];
      thread_starts[i] = start << 16 | size;
      start += size;
    }
    ptx::sync_block();

    each_item([&](u32 i, u32) {
      const u32 bucket = starts[bucket_of(i)];
      items[(bucket >> 16) + places[i]] = mine_[i];
      places[i] = bucket;
    });
    ptx::sync_block();
    each_item([&](u32 i, u32) {
      const u64* others = items + (places[i] >> 16);
      const u32 size = places[i] & 0xffff;
      places[i] >>= 16;
#pragma unroll 2
      for (u32 other = 0; other < size; ++other) places[i] += others[other] < mine_[i];
    });
    ptx::sync_block();
    each_item([&](u32 i, u32) { items[places[i]] = mine_[i]; });
    ptx::sync_block();
    return true;
  }

  // Least significant byte first, over just the bytes in which the keys can differ.
  DEVICE void sort_by_digits(u32 least, u32 span) {
    u64* items = items_;
    u16* counters = reinterpret_cast<u16*>(counters_);  // a row for each warp, and one for all
    u16* warp_counts = counters + warp() * kBins;
    const u32 warps = divide_up(count_, 32 * each_);
    for (u32 shift = 0;; shift += 8) {
      const auto digit_of = [&](u32 i) {
        return (key_of(mine_[i]) - least) >> shift & (kBins - 1);
      };
      u32 ranks[kSortItems] = {};
      if (warp() < warps) {
        reinterpret_cast<Vec*>(warp_counts)[lane()] = Vec{};
#pragma unroll
        for (u32 i = 0; i < kSortItems; ++i) {
          if (i >= each_) break;
          const u32 digit = digit_of(i),
                    same = lanes_with(digit, ptx::ballot(first_ + 32 * i < count_));
          ptx::sync_warp();
          ranks[i] = warp_counts[digit] + ptx::popcount(same & lanes_below());
          ptx::sync_warp();
          if (same >> lane() == 1) warp_counts[digit] = ranks[i] + 1;
        }
      }
      ptx::sync_block();
      if (warp() == 0) accumulate_counters(counters, warps);
      ptx::sync_block();
      each_item([&](u32 i, u32) {
        const u32 digit = digit_of(i);
        items[counters[warps * kBins + digit] + warp_counts[digit] + ranks[i]] = mine_[i];
      });
      ptx::sync_block();
      if (span >> shift < kBins) return;
      each_item([&](u32 i, u32 place) { mine_[i] = items[place]; });
    }
  }

  u64* const items_;
  u32* const counters_;
  const u32 count_;
  const u32 each_;   // items to a thread; a warp's are consecutive
  const u32 first_;  // this thread's first
  u32 best_ = ~0u;
  u64 mine_[kSortItems] = {};
};
