// A grid that just fills the GPU, whose blocks get equal shares of the live keys.
//
// A unit is some queries of one sequence, which are scored together. Every block reads all windows
// and lays the units' tiles end to end, so the blocks agree on their shares without a word.
#pragma once

#include "score/scoring.cuh"

constexpr u32 kMaxUnits = 1024;  // in a launch

// Lets the compiler know that a value is the same in every lane.
DEVICE u32 uniform(u32 x) { return ptx::warp_min(x); }

// Some of a unit's tiles.
struct Item {
  u32 sequence, query;
  Window span;      // of all of the unit's windows
  u32 first, stop;  // columns, or with candidate blocks, slots

  // Just its sequence and first query. Most launches need no division for that.
  static DEVICE Item of_unit(const ScoreParams& p, u32 unit) {
    if (p.sequence_units == 1) return {unit, 0};
    return {unit / p.sequence_units, unit % p.sequence_units * p.unit_queries};
  }

  DEVICE u32 queries(const ScoreParams& p) const {
    return lesser(p.unit_queries, p.queries - query);
  }

  // The columns whose keys may be wanted.
  DEVICE Window live(const ScoreParams& p) const {
    return p.has_candidates() ? window_of(p, sequence, query) : span;
  }
};

// The schedule lies in shared memory. Starting on a unit costs a block as much as kStartTiles
// tiles. A thread reads kAtOnce windows at a time, which pays with thousands of queries.
template <u32 kThreads, u32 kTileKeys, u32 kStartTiles = 0, u32 kAtOnce = 1, u32 kPerLane = 1>
class Schedule {
 public:
  // The whole block takes part.
  DEVICE void make(const ScoreParams& p) {
    const u32 units = p.sequences * p.sequence_units, each = divide_up(units, kThreads);
    find_spans(p, units);
    ptx::sync_block();

    const u32 first = lesser(ptx::thread() * each, units), stop = lesser(first + each, units);
    u32 thread_weight = 0;
#pragma unroll 1
    for (u32 unit = first; unit < stop; ++unit) thread_weight += weight(units_[unit].span);
    const u32 through = inclusive_warp_sum(thread_weight);
    if (lane() == 31) per_warp_[warp()] = through;
    ptx::sync_block();

    const u32 theirs = lane() < kThreads / 32 ? per_warp_[lane()] : 0;
    const u32 total = ptx::warp_sum(theirs), share = total / ptx::blocks(),
              rest = total % ptx::blocks();
    const u32 from = ptx::block() * share + lesser(ptx::block(), rest),
              to = from + share + (ptx::block() < rest);
    u32 before = ptx::warp_sum(lane() < warp() ? theirs : 0) + through - thread_weight;
    if (ptx::thread() == 0) share_ = {from, to};
#pragma unroll 1
    for (u32 unit = first; unit < stop; ++unit) {
      const Window place = {before, before + weight(units_[unit].span)};
      units_[unit].before = before;
      if (place.holds(from)) first_unit_ = unit;
      if (place.holds(to - 1)) last_unit_ = unit;
      before = place.to;
    }
    ptx::sync_block();
  }

  // Calls f(item) for the block's share. Whole warps call it.
  //
  // The first unit comes last, since it may start anywhere. Blocks then tend to read the same keys
  // at the same time, and so from L2.
  template <class F>
  DEVICE void each_item(const ScoreParams& p, F f) const {
    if (uniform(share_.length()) == 0) return;
    const u32 first = uniform(first_unit_), count = uniform(last_unit_) - first + 1;
#pragma unroll 1
    for (u32 i = 1; i <= count; ++i) {
      const u32 unit = first + (i < count ? i : 0);
      const Window span = units_[unit].span;
      const u32 start = units_[unit].before + kStartTiles;
      const u32 from = greater(share_.from, start), to = lesser(share_.to, start + tiles(span));
      if (!uniform(from < to)) continue;
      const u32 origin = span.from / kTileKeys - start;
      const Item named = Item::of_unit(p, unit);
      f(Item{named.sequence, named.query, span, uniform(origin + from) * kTileKeys,
             uniform(origin + to) * kTileKeys});
    }
  }

 private:
  static DEVICE u32 tiles(Window span) {
    return divide_up(span.to, kTileKeys) - span.from / kTileKeys;
  }
  static DEVICE u32 weight(Window span) { return span.to ? kStartTiles + tiles(span) : 0; }

  static DEVICE Window joined(Window a, Window b) {
    return {lesser(a.from, b.from), greater(a.to, b.to)};
  }

  // A unit has 2^unit_shift lanes, with kPerLane of its queries each.
  DEVICE void find_spans(const ScoreParams& p, u32 units) {
    const u32 lanes = 1 << p.unit_shift, query = lane() & (lanes - 1);
#pragma unroll 1
    for (u32 at = ptx::thread(); at - lane() < units << p.unit_shift; at += kAtOnce * kThreads) {
      Window spans[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const Item item = Item::of_unit(p, lesser((at + i * kThreads) >> p.unit_shift, units - 1));
        spans[i] = {~0u, 0};
#pragma unroll
        for (u32 j = 0; j < kPerLane; ++j) {
          const u32 number = item.query + lesser(query + 32 * j, p.unit_queries - 1);
          const Window window =
              p.candidates ? Window{0, p.slots} : window_of(p, item.sequence, number);
          spans[i] = joined(spans[i], window.length() ? window : spans[i]);
        }
      }
#pragma unroll 1
      for (u32 bit = 1; bit < lanes; bit *= 2) {
        for_each(spans, [&](Window& span) {
          span = joined(span, {ptx::from_lane(span.from, lane() ^ bit),
                               ptx::from_lane(span.to, lane() ^ bit)});
        });
      }
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const u32 unit = (at + i * kThreads) >> p.unit_shift;
        if (query == 0 && unit < units)
          units_[unit].span = {lesser(spans[i].from, spans[i].to), spans[i].to};
      }
    }
  }

  struct Unit {
    Window span;
    u32 before;  // the weight of the units before it
  };

  Window share_;
  u32 first_unit_, last_unit_;
  u32 per_warp_[32];
  Unit units_[kMaxUnits];
};
