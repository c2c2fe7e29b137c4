// Rows that fit in the registers of a block, or of a team: load once, select, finish.
#pragma once

#include "topk/registers.cuh"
#include "topk/winners.cuh"

template <class Epilogue, u32 kCount, class AllParams>
DEVICE void select_in_registers(const AllParams& p, const Row& row) {
  const Registers<kCount> held(p, row);
  Block block;
  Cluster cluster(p, row.team);
  const RadixSelect select = {row.need(), kAbsent,      held.guess(),
                              0,          finds_nan(p), row.team.is_shared()};
  finish_row<Epilogue>(p, row, held, radix_select(held, select, cluster), cluster, block);
}

template <class Epilogue, class AllParams>
DEVICE void short_rows(const AllParams& p) {
  start_block();
  Row row = own_row(p);
  if (needs_selection<Epilogue>(p, row)) select_in_registers<Epilogue, kVectors>(p, row);
}
