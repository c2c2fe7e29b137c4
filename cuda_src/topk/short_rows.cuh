// Many rows that each fit in the registers of a block: load once, select, finish.
#pragma once

#include "topk/registers.cuh"
#include "topk/winners.cuh"

template <class Epilogue, class AllParams>
DEVICE void short_rows(const AllParams& p) {
  start_block();
  Row row = cluster_row(p);
  if (!needs_selection<Epilogue>(p, row)) return;
  const Registers<kVectors> held(p, row);
  Block block;
  Cluster cluster(p, row.group);
  const RadixSelect select = {row.need(), kAbsent, held.guess(), 0, finds_nan(p), false};
  finish_row<Epilogue>(p, row, held, radix_select(held, select, cluster), cluster, block);
}
