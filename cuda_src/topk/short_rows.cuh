// Rows that fit in the registers of a block, or of a cluster: load once, select, finish.
#pragma once

#include "topk/compact.cuh"
#include "topk/registers.cuh"
#include "topk/winners.cuh"

template <class Epilogue, class AllParams>
DEVICE void short_rows(const AllParams& p) {
  Row row = open_row(p, [](const Row&) {});
  if (row.length == 0) return Epilogue::empty(p);
  row.k = Epilogue::k(p, Cluster::row());
  const Registers held(p, row, Codec(p.largest));

  Block block;
  Cluster cluster(p);
  const Cut cut = radix_select(held, {row.need(), kAbsent, held.guess(), 0, finds_nan(p), true},
                               cluster, block);
  if (found_nan(p, cut)) return Epilogue::nan(p);
  const u32 count = compact(held, cut, shared_at<u16>(p.plan.winners_at), block);
  Epilogue::finish(p, Winners<Registers>{p, row, held, cluster, cut, count}, block);
}
