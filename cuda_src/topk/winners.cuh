// What a selection hands to its epilogue.
//
// An epilogue is a type that says what becomes of a row. Every block of the row calls:
//   k(p, row)                 how many winners it wants, at most p.k
//   empty(p), nan(p)          in place of `finish`, for a row with no element or with a refused NaN
//   finish(p, winners, block)
#pragma once

#include "topk/row.cuh"
#include "topk/sort.cuh"

constexpr bool kSorted = BY_RANK;  // the output is in rank order, not column order

DEVICE bool finds_nan(const Params& p) { return p.on_nan != OnNan::rank; }
DEVICE bool found_nan(const Params& p, const Cut& cut) {
  return finds_nan(p) && cut.key == kNanFirstKey;
}

// This block's `count` winners, as `compact` listed them.
template <class Held>
struct Winners {
  const Params& p;
  const Row& row;
  const Held& held;
  const Cluster& cluster;
  Cut cut;
  u32 count;

  DEVICE u32 column(u32 i) const { return held.column(handle(i)); }
  DEVICE u32 key(u32 i) const { return held.key(handle(i)); }

  // Leaves all of the row's winners, in rank order, in the sort_items of its first block.
  DEVICE void sort(Block& block) const {
    const auto fetch = [&](u32 i) { return make_item(key(i), column(i)); };
    if constexpr (kClustered) {
      u64* items = sort_items(p);
      cluster.gather(items, cut.first_slot, count, row.need(), fetch);
      if (Cluster::rank() == 0) {
        Sorter(p, row.need()).sort(cut.key, block, [&](u32 i) { return items[i]; });
      }
    } else {
      Sorter(p, count).sort(cut.key, block, fetch);
    }
  }

 private:
  DEVICE u32 handle(u32 i) const { return shared_at<u16>(p.plan.winners_at)[i]; }
};
