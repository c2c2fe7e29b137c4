// Rows whose bins fit in the shared memory of a block, or of a group, selected in one round.
//
// Elements in better bins than the k-th's have won. Those in its bin, as a rule a few dozen, are
// the finalists, and only their exact keys are read.
#pragma once

#include "topk/binned_share.cuh"
#include "topk/finalists.cuh"
#include "topk/winners.cuh"

// Lists the group's `total` winners, and hands them to the epilogue. `rule` says which finalists
// win, and `earlier` how many of them do in the group's earlier blocks.
template <class Epilogue, class AllParams, class Held, class Rule>
DEVICE void finish_binned(const AllParams& p, const Row& row, const Held& held,
                          const Codes<Held>& codes, const Rule& rule, const Bin& bin, u32 earlier,
                          u32 total, const Cluster& cluster, Block& block) {
  const u32 listed = codes.list_winners(rule, shared_at<u32>(p.plan.winners_at));
  const u32 count = row.group.is_shared() ? listed : total;
  const Cut cut = {/* the key is not known */ kAbsent, 0, bin.earlier_ahead + earlier};
  Epilogue::finish(p, Winners<Held>{p, row, held, cluster, cut, count, total}, block);
}

// Finishes a row whose k-th lies in an unusual bin: a crowded one, or that of NaN, an infinity or
// the kept elements, which are all equal. Finalists that are too many to list are read again in
// each round of their radix select.
template <class Epilogue, class AllParams>
COLD void finish_unusual(SharedParams<AllParams> shared, Row row, Bin bin, Cluster::State state) {
  const AllParams& p = *shared;
  if (finds_nan(p) && bin.index == kNanBin) return Epilogue::nan(p, row);
  u32 total = row.need();
  if (kExtended && p.on_nan == OnNan::skip && bin.index == kNanBin) total -= bin.rank, bin.rank = 0;
  BinnedShare held(p, row);
  held.deal_runs();
  u32* room = held.histogram();
  Block block;
  Cluster cluster(p, row.group, state);
  const bool overflows = Centre::may_overflow(row) && bin.index != kNanBin;
  const bool finite = is_finite_bin(bin.index) || overflows,
             listed = finite && bin.size <= Finalists::kMost;
  Cut cut = cut_by_column(bin);
  if (finite && !listed) {
    if (const KeyRange range = range_of_finalists(held, bin, row.group, cluster, block);
        range.span) {
      cut = select_in_bin<8>(held, bin, range, room, row.group, cluster);
      held.split_at(cut.key, bin.index);
    }
  }
  const Codes<BinnedShare> codes(held, bin.index, block);
  const auto finish = [&](const auto& rule, u32 earlier) {
    finish_binned<Epilogue>(p, row, held, codes, rule, bin, earlier, total, cluster, block);
  };
  if (!listed) return finish(FirstTies{cut.ties}, cut.first_slot);
  Finalists finalists(bin, room, row.group, cluster);
  finalists.select(held, codes, block);
  finish(finalists, finalists.earlier());
}

template <class Epilogue, class AllParams>
DEVICE void select_binned(const AllParams& p, const Row& row, Cluster::State state = {}) {
  Cluster cluster(p, row.group, state);
  BinnedShare held(p, row);
  held.count(cluster);
  u32* histogram = held.histogram();
  const Bin bin = find_bin(histogram, row.need(), finds_nan(p), row.group, cluster);
  if (!(kExactBins ? is_exact_bin(bin.index) : Finalists::can_rank(bin))) {
    return finish_unusual<Epilogue>(SharedParams(p), row, bin, cluster.state());
  }
  Block block;
  const Codes<BinnedShare> codes(held, bin.index, block);
  const auto finish = [&](const auto& rule, u32 earlier) {
    finish_binned<Epilogue>(p, row, held, codes, rule, bin, earlier, row.need(), cluster, block);
  };
  if constexpr (kExactBins) {
    const Cut cut = cut_by_column(bin);
    finish(FirstTies{cut.ties}, cut.first_slot);
  } else {
    Finalists finalists(bin, histogram, row.group, cluster);
    finalists.rank(held, codes, [&] { return bin.earlier_within; });
    finish(finalists, finalists.earlier());
  }
}

template <class Epilogue, class AllParams>
DEVICE void binned_rows(const AllParams& p) {
  Cluster::open();
  ptx::check_shared_memory();
  await_inputs();
  Row row = cluster_row(p);
  if (needs_selection<Epilogue>(p, row)) select_binned<Epilogue>(p, row);
}
