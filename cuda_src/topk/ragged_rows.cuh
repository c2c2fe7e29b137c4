// Rows whose lengths only the GPU knows: each gets the blocks and the method that suit its own.
#pragma once

#include "topk/long_rows.cuh"
#include "topk/outliers.cuh"
#include "topk/short_rows.cuh"

constexpr u32 kRaggedVectors = 8;  // that a thread holds of a row in registers

template <class Epilogue, class AllParams>
DEVICE void select_by_length(const AllParams& p, Team team, Window window) {
  // A team's exchanges would cost a short row more than they save.
  if (kClustered && window.length() <= p.plan.ragged.solo_columns) {
    Row row(p, {team.row, 0, 1}, window);
    if (!team.leads() || !needs_selection<Epilogue>(p, row)) return;
    return select_in_registers<Epilogue, kRaggedVectors>(p, row);
  }
  Row row(p, team, window);
  if (!needs_selection<Epilogue>(p, row)) return;
  const u32 share = team.share(row.vectors);
  // With all eight, a team spills registers, and each exchange drops the spills from L1.
  if (kClustered && !kExtended && share <= kRaggedVectors / 2 * ptx::threads()) {
    select_in_registers<Epilogue, kRaggedVectors / 2>(p, row);
  } else if (share <= kRaggedVectors * ptx::threads()) {
    select_in_registers<Epilogue, kRaggedVectors>(p, row);
  } else {
    select_streaming<Epilogue>(p, row);
  }
}

template <class Epilogue, class AllParams>
DEVICE void ragged_rows(const AllParams& p) {
  Team team = Team::whole_cluster(p);
  // The launch for the outliers runs beside the one before it, and ends after it.
  const bool helps = kClustered && p.plan.ragged.takes_outliers;
  start_block(helps);
  if (helps) team.row = Outliers::row(p, team.row);
  if (!helps || team.row < p.rows) {
    const Window window = p.window(team.row);
    if (helps || !Outliers::include(p, window)) select_by_length<Epilogue>(p, team, window);
  }
  if (helps && ptx::block() == 0) ptx::pdl_wait();
}
