// A block's shared memory, and the prefix sums that keep its work in column order.
#pragma once

#include "common/keys.cuh"
#include "common/warp.cuh"

constexpr u32 kBins = 256;

// Where the top k end. Every key below `key` is selected, and so are the first few equal to it.
struct alignas(16) Cut {
  enum State : u32 { searching, found, missed, misguessed };

  u32 key;
  u32 ties;        // how many elements equal to `key` this block may select
  u32 first_slot;  // how many the row's earlier blocks select
  State state;
};

// The bin of a histogram that holds a wanted rank.
struct alignas(16) Bin {
  u32 index;  // one past the last if all hold too few
  u32 rank;   // within it
  u32 size;
  u32 earlier_ahead, earlier_within;  // what a group's earlier blocks have before it, and in it
};

// Mbarriers 0 and 1 serve the histogram rounds in turn, and the others follow them.
enum Mbarrier : u32 { kGatherMbarrier = 2, kWinnerMbarrier, kMbarriers };

// The start of shared memory. The plan places the buffers whose sizes vary behind it.
struct Header {
  u32 discarded[4];             // the last is bin -1, which is never read
  alignas(16) u32 bins[kBins];  // all zero between uses
  Vec edges[2];                 // canonical scores of the window's first and last vector
  Cut cut;
  Bin bin;
  u32 sections[32];     // cumulative counts of a wide histogram, kBins at a time
  u32 per_warp[2][32];  // used in turn, so that one barrier is enough for each use
  struct {
    u32 total, earlier, listed;
  } finalists;  // keys in the bin that a round chose: the group's, earlier blocks', this one's
  float scale, minus_centre;  // see topk/centre.cuh
  u32 guess;                  // a Probe's
  u32 tied_rank;              // how many of the last round's bin the group selects
  u64 mbarriers[kMbarriers];
  i64 offset, table;  // the row's output_idx_offset and row of the page table
  u32 origin;         // the column from which its indices count
};

static_assert(sizeof(Header) <= HEADER_BYTES);

template <class T>
DEVICE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

DEVICE Header& header() { return *shared_at<Header>(0); }

DEVICE void clear_bins() {
  ptx::check_shared_memory();  // in a branch, it would cost the whole kernel its uniform registers
  if (ptx::thread() >= 32) return;
  Vec* bins = reinterpret_cast<Vec*>(header().bins);
  bins[lane()] = bins[32 + lane()] = Vec{};
}

template <class T>
struct SumsOf {
  T before, total;
};
using Sums = SumsOf<u32>;

// Collective operations of a whole block. Each is also a barrier.
class Block {
 public:
  // Sums the `x` of each warp's last lane, over the earlier warps and over all.
  DEVICE Sums sum_warps(u32 x) {
    const u32 theirs = share(x, 0);
    return {ptx::warp_sum(lane() < warp() ? theirs : 0), ptx::warp_sum(theirs)};
  }

  DEVICE Sums sum_threads(u32 x) {
    const u32 through = inclusive_warp_sum(x);
    const Sums warps = sum_warps(through);
    return {warps.before + through - x, warps.total};
  }

  // Sums 64-bit numbers in three parts, each small enough that the block's sum cannot overflow.
  DEVICE SumsOf<u64> sum_threads(u64 x) {
    SumsOf<u64> sums = {};
#pragma unroll
    for (u32 shift = 0; shift < 64; shift += 22) {
      const Sums part = sum_threads(u32(x >> shift) % (1 << 22));
      sums = {sums.before + (u64(part.before) << shift), sums.total + (u64(part.total) << shift)};
    }
    return sums;
  }

  DEVICE u32 total(u32 x) { return sum_warps(ptx::warp_sum(x)).total; }

  DEVICE u32 min_threads(u32 x) { return ptx::warp_min(share(ptx::warp_min(x), ~0u)); }

 private:
  // Gives lane w of every warp the `x` of warp w's last lane.
  DEVICE u32 share(u32 x, u32 absent) {
    u32* slots = header().per_warp[turn_ ^= 1];
    if (lane() == 31) slots[warp()] = x;
    ptx::sync_block();
    return lane() < ptx::threads() / 32 ? slots[lane()] : absent;
  }

  u32 turn_ = 0;
};
