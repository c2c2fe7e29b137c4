// What the indexer's kernels share.
//
// Queries come in sequences, and a sequence's queries share their keys. Those lie in the pages that
// a block table names, or without one, in the page of the sequence's own number.
//
// A kernel stores its scores densely, or lists those that pass a threshold. Both compute the same
// bits.
#pragma once

#include "common/array.cuh"
#include "common/threshold.cuh"
#include "common/warp.cuh"
#include "score/formats.cuh"

constexpr bool kThresholded = THRESHOLDED;
// Only sm90_paged.cu knows when it is compiled that it has a block table and no `begin`, and
// whether it has candidate blocks.
enum class Paging { unknown, pages, candidates };
constexpr Paging kPaging = Paging::PAGING;
constexpr bool kPaged = kPaging != Paging::unknown;
constexpr bool kSamples = SAMPLES;  // its `step` may be other than 1

// In the order of their use, so that they share few lines of the constant cache.
struct alignas(64) ScoreParams {
  u8* needed;             // see is_idle
  Strided<2> begin, end;  // [sequence, query]
  u32 sequences, queries;
  u32 columns;                     // as the windows count them
  u32 causal, lag;                 // if causal, query i's window ends lag - i before its `end`
  u32 shortest, longest;           // a window of any other length counts as empty
  u32 unscored;                    // one of no more is noted, but not scored: all of its keys win
  u32 step;                        // k and scale hold every step-th column, and so do the scores
  u32 splits;                      // blocks that share the columns of the same queries
  u32 unit_queries;                // that are scored together
  u32 unit_shift;                  // see Schedule::find_spans
  u32 sequence_units;              // `queries` over unit_queries, rounded up
  u32 block_fraction;              // 2^32 over the blocks, rounded down
  u32 slots;                       // for each query, the columns of its candidate blocks
  u32 candidate_shift, run_shift;  // a block has 2^shift keys, and so has a run of sm90_paged.cu
  u32 page_keys, page_fraction;    // the latter is 2^32 - 1 over the former, rounded down
  u32 tables, pages;
  u32 heads, dimensions;  // `dimensions` counts array items
  u32 padded_heads;       // as sm90_indexer.cu pads them: see Chains
  Dtype weight_type;
  u32 rebase_mask;        // a row of scores starts at column `begin & rebase_mask`
  u32 histograms_at;      // a byte offset into shared memory
  u32 flip;               // the sign bit if the smallest scores are the best, else 0
  Strided<3> candidates;  // [sequence, query, block], or if `indexed`, [sequence, query, slot]
  Strided<1> table_rows;  // [sequence]: its row of the table, unless that is its own number
  Strided<2> table;       // [tables, page_of(column)]
  Strided<3> k, scale;    // [page, key, dimension or block of 32]; a key may have one float32 scale
  Strided<4> q, q_scale;  // [sequence, query, head, the same]
  Strided<3> weights;     // [sequence, query, head]
  Strided<2> scores;      // [sequence, query, column], or for a list [sequence, query, slot]
  Strided<2> histograms;  // [sequence, query], ScoreHistogram, end to end: see counting.cuh
  Strided<2> listed;      // [sequence, query, slot]: the column of each listed score
  Strided<2> scored;      // [sequence, query], Window: see note_windows
  Strided<2> counters;    // [sequence, query], Counters; a launch with no threshold starts them
  Strided<2> threshold;   // [sequence, query]: the sampled score that others must reach
  Strided<2> threshold_place;  // [sequence, query]: its column in the sample
  Strided<2> key_mask;         // [sequence, column], bool
  u32 indexed;                 // the candidates are columns, and their scores go to their own slots
  u32 capacity;                // slots in a list
  u32 sample_step;             // the sample's step
  TensorMap key_map;           // of k's bytes, for TMA

  DEVICE bool has_candidates() const {
    return kPaged ? kPaging == Paging::candidates : bool(candidates);
  }

  // The product is at most one short, since a column is below 2^31.
  DEVICE u32 page_of(u32 column) const {
    const u32 page = ptx::multiply_high(column, page_fraction);
    return page + (column - page * page_keys >= page_keys);
  }

  DEVICE bool allows(u32 sequence, u32 column) const {
    return kPaged || !key_mask || ptx::load(key_mask.at<u8>(sequence, column));
  }

  DEVICE u32 keys() const { return divide_up(columns, step); }

  // If so, they would only push the scores out of L2.
  DEVICE bool reads_keys_once() const { return sequence_units == 1; }
};

// A query beyond the last has an empty window.
DEVICE Window full_window(const ScoreParams& p, u32 sequence, u32 number) {
  const u32 query = lesser(number, p.queries - 1), lag = p.causal ? p.lag - query : 0;
  const u32 from = kPaged ? 0 : p.begin.clamped(0, p.columns, sequence, query);
  const u32 to =
      greater(p.end.clamped(p.columns, p.columns + lag, sequence, query), from + lag) - lag;
  const bool counts = (number == query) & (to - from >= p.shortest) & (to - from <= p.longest);
  return counts ? Window{from, to} : Window{0, 0};
}

// A query's window, among the keys that this launch scores.
DEVICE Window noted_window(const ScoreParams& p, u32 sequence, u32 query) {
  const Window window = full_window(p, sequence, query);
  if (!kSamples || p.step == 1) return window;
  return {divide_up(window.from, p.step), divide_up(window.to, p.step)};
}

// A query's window as noted_window gives it, but empty if it is so short that all of its keys win.
DEVICE Window window_of(const ScoreParams& p, u32 sequence, u32 query) {
  const Window window = noted_window(p, sequence, query);
  return kThresholded || window.length() > p.unscored ? window : Window{0, 0};
}

// Where a query's score of column 0 would be.
DEVICE float* scores_of(const ScoreParams& p, u32 sequence, u32 query, Window window) {
  return p.scores.at<float>(sequence, query) - (window.from & p.rebase_mask);
}

// Tells the selection which columns have scores. The grid's last blocks do it: they have least
// work.
DEVICE void note_windows(const ScoreParams& p) {
  if (!(p.scored || p.counters)) return;
#pragma unroll 1
  for (u32 row = (ptx::blocks() - 1 - ptx::block()) * ptx::threads() + ptx::thread();
       row < p.sequences * p.queries; row += ptx::blocks() * ptx::threads()) {
    const u32 sequence = row / p.queries, query = row % p.queries;
    if (p.scored) {
      const Window window = noted_window(p, sequence, query);
      ptx::store(p.scored.at<u32>(sequence, query), window.from);
      ptx::store(p.scored.at<u32>(sequence, query) + 1, window.to);
    }
    if (p.counters && !kThresholded) {
      const Window window = full_window(p, sequence, query);
      ptx::store(p.counters.at<Vec>(sequence, query),
                 Vec{{p.slots, window.length(), window.to, 0}});
    }
  }
}
