// Rows whose lengths only the GPU knows: each gets the blocks and the method that suit its own.
#pragma once

#include "topk/binned_rows.cuh"
#include "topk/long_rows.cuh"
#include "topk/outliers.cuh"

constexpr bool kHelps = HELPS;  // this launch has a cluster for each outlier, and not for each row

template <class Epilogue, class AllParams>
DEVICE void select_by_length(const AllParams& p, Row row, Cluster::State state = {}) {
  if (!needs_selection<Epilogue>(p, row)) return;
  if (row.group.share(row.vectors) <= p.plan.binned) return select_binned<Epilogue>(p, row, state);
  clear_bins();
  select_streaming<Epilogue>(p, row, state);
}

constexpr u32 kNoBorrower = kMaxGroup;

// Whether one block can bin a window, wherever it starts.
DEVICE bool fits_one_block(const Params& p, u32 length) {
  return length < (p.plan.binned - 1) * kPerVector;
}

// Lane i has the length of the cluster's row i. Returns the row that should borrow every block once
// the others are done, each by one block. That pays if it saves more than the slowest other takes.
DEVICE u32 find_borrower(const Params& p, u32 length) {
  const Ragged& plan = p.plan.ragged;
  if (!ptx::ballot(length > plan.borrowing_columns)) return kNoBorrower;
  const u32 top = ptx::warp_max(lesser(length, (1u << 27) - 1) * kMaxGroup + lane() % kMaxGroup);
  const u32 longest = top % kMaxGroup, second = ptx::warp_max(lane() == longest ? 0 : length);
  const u32 excess = top / kMaxGroup - plan.borrowing_columns;
  const u32 saved = excess / plan.group - excess / p.plan.cluster;
  return second < saved && fits_one_block(p, second) ? longest : kNoBorrower;
}

// A cluster serves one row or several, from `first_row` on, each with a group of its blocks. A
// block selects from at most one row alone, and then from at most one in a group.
template <class Epilogue, class AllParams>
DEVICE void select_in_cluster(const AllParams& p, u32 first_row) {
  const Ragged& plan = p.plan.ragged;
  // The cluster's rows; this block's rank, its group's row among those, and that group's first
  // block.
  u32 rows, rank, row_number, first;
  u32 solo_below;  // the lengths that this block takes alone: none, unless it leads a group
  const Window each = p.window(lesser(first_row + lesser(lane(), plan.rows - 1), p.rows - 1), [&] {
    rows = lesser(plan.rows, p.rows - first_row);
    rank = ptx::cluster_rank(), row_number = rank / plan.group,
    first = row_number * plan.group.value;
    solo_below = ptx::computed_now(rank == first && row_number < rows ? plan.solo_columns + 1 : 0);
    Cluster::open();
  });
  const auto window_of = [&](u32 i) {
    return Window{kPlain ? 0 : ptx::from_lane(each.from, i), ptx::from_lane(each.to, i)};
  };
  const auto borrower = [&] { return find_borrower(p, lane() < rows ? each.length() : 0); };
  Window window = window_of(row_number);
  BlockGroup group = {first_row + row_number, rank - first, plan.group, true, first};

  // A group's exchanges would cost a short row more than they save. Such a row starts before
  // anything else is decided.
  bool alone = window.length() < solo_below;
  if (!alone && solo_below) {
    const u32 which = borrower();
    const bool has_no_partner = plan.group.value == 1 && fits_one_block(p, window.length());
    alone = which == kNoBorrower ? has_no_partner : which != row_number;
  }
  if (alone) {
    Row row(p, {group.row, 0}, window);
    if (needs_selection<Epilogue>(p, row)) select_binned<Epilogue>(p, row);
  }
  if (const u32 which = borrower(); which != kNoBorrower) {
    ptx::sync_block();
    group = {first_row + which, rank, p.plan.cluster, true}, window = window_of(which);
  } else if (alone || row_number >= rows || window.length() <= plan.solo_columns) {
    return;
  } else if (window.length() <= plan.eight_columns) {
    if (group.rank >= 8) return;
    group.blocks = Divisor::of<8>();
  }
  select_by_length<Epilogue>(p, Row(p, group, window));
}

template <class Epilogue, class AllParams>
DEVICE void ragged_rows(const AllParams& p) {
  await_inputs(/* beside */ kHelps);
  BlockGroup group = BlockGroup::whole_cluster(p);
  if constexpr (kHelps) {
    group.row = Outliers::row(p, group.row);
    if (group.row < p.rows) {
      Cluster::open();
      select_by_length<Epilogue>(p, Row(p, group, p.window(group.row)));
    }
    if (ptx::block() == 0) ptx::pdl_wait();  // this launch must end after the one beside it
  } else if constexpr (kClustered) {
    select_in_cluster<Epilogue>(p, group.row * p.plan.ragged.rows);
  } else {
    const Window window = p.window(group.row, [] { ptx::check_shared_memory(); });
    if (!Outliers::include(p, window)) select_by_length<Epilogue>(p, Row(p, group, window));
  }
}
