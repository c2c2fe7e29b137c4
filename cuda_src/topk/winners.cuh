// What a selection hands to its epilogue.
//
// An epilogue is a type that says what becomes of a row. Every block of the row calls:
//   k(p, row)                   how many winners it wants: at most p.k, and 0 only if kDeclines
//   finish(p, winners, block)
// or, in place of `finish`:
//   nan(p, row)                 for a row with a NaN that is refused
//   all(p, row)                 for a row of at most k elements in no order, which may be empty,
//                               and for one of which it wants no winner
#pragma once

#include "topk/compact.cuh"
#include "topk/out_of_line.cuh"
#include "topk/row.cuh"
#include "topk/sort.cuh"

constexpr bool kSorted = BY_RANK;  // the output is in rank order, not column order

// This block's `count` winners, as `compact` listed them.
template <class Held>
struct Winners {
  using Handle = typename Held::Handle;

  const Params& p;
  const Row& row;
  const Held& held;
  const Cluster& cluster;
  Cut cut;
  u32 count, total;  // `total` counts the whole group's winners

  DEVICE u32 column(u32 i) const { return held.column(handle(i)); }
  DEVICE u32 key(u32 i) const { return held.key(handle(i)); }

  // The columns from i on, which is a multiple of four.
  DEVICE Vec four_columns(u32 i) const {
    struct alignas(4 * sizeof(Handle)) Four {
      Handle handles[4];
    };
    const Four four = shared_at<Four>(p.plan.winners_at)[i / 4];
    return {{held.column(four.handles[0]), held.column(four.handles[1]),
             held.column(four.handles[2]), held.column(four.handles[3])}};
  }

  // Leaves all of the row's winners, in rank order, in the sort_items of its first block.
  DEVICE void sort(Block& block) const {
    const auto fetch = [&](u32 i) { return make_item(key(i), column(i)); };
    u64* items = sort_items(p);
    if constexpr (kClustered) {
      if (row.group.is_shared()) cluster.gather(items, cut.first_slot, count, total, fetch);
    }
    if (!row.group.leads() || (kExtended && total == 0)) return;
    Sorter(p, total).sort(cut.key, block,
                          [&](u32 i) { return row.group.is_shared() ? items[i] : fetch(i); });
  }

 private:
  DEVICE u32 handle(u32 i) const { return shared_at<Handle>(p.plan.winners_at)[i]; }
};

// Out of line, for the kernels that are bound by their instructions.
template <class Epilogue, class AllParams>
COLD void pass_on(SharedParams<AllParams> p, Row row) {
  Epilogue::all(*p, row);
}

// Sets the row's k. A row that needs no selection goes to the epilogue at once.
template <class Epilogue, class AllParams>
DEVICE bool needs_selection(const AllParams& p, Row& row) {
  row.k = Epilogue::k(p, row.group.row);
  const bool unread = !kSorted && !kExtended && !finds_nan(p);
  if (row.length > (unread ? row.k : 0) && (!Epilogue::kDeclines || row.k)) return true;
  if constexpr (FIXED_THREADS && !Epilogue::kDeclines) {
    if (row.length || !p.skips_empty) pass_on<Epilogue>(SharedParams(p), row);
  } else {
    Epilogue::all(p, row);
  }
  return false;
}

template <class Epilogue, class AllParams, class Held>
DEVICE void finish_row(const AllParams& p, const Row& row, const Held& held, Cut cut,
                       const Cluster& cluster, Block& block) {
  if (finds_nan(p) && cut.key == kNanKey) return Epilogue::nan(p, row);
  u32 total = row.need();
  if (kExtended && p.on_nan == OnNan::skip && cut.key == kNanKey) {  // every tie is a NaN
    total -= header().tied_rank;
    cut.first_slot -= header().tied_rank - cut.ties;
    cut.ties = 0;
  }
  const u32 count = compact(held, cut, shared_at<typename Held::Handle>(p.plan.winners_at), block);
  Epilogue::finish(p, Winners<Held>{p, row, held, cluster, cut, count, total}, block);
}
