// What a vector search's kernels are told at launch, and what they note about each query.
#pragma once

#include "common/threshold.cuh"
#include "common/warp.cuh"
#include "search/vectors.cuh"

enum class Metric : u32 { ip, cosine, l2 };
enum class Nans : u32 { first, last, skip };  // where a NaN score ranks

constexpr u32 kPadding = 64;  // the frame and the operands are zero up to a multiple of this

// How far a query's scores may lie from what the tensor cores give. See bound.cuh.
struct Margin {
  float reach, slope, floor;

  DEVICE float upper(float dot, float term) const { return ptx::fused(reach, term, dot); }
  DEVICE float lower(float upper, float term) const {
    return upper - ptx::fused(slope, ptx::magnitude(term), floor);
  }
};

struct alignas(16) Notes {
  Counters counters;  // of its list of scores
  u32 candidates;     // upper bounds that passed the threshold, whether or not their list had room
  Margin margin;
};

// The arrays of two axes, and those of one, start with the query.
struct alignas(64) SearchParams {
  Vectors points, queries;
  Metric metric;
  Nans nans;
  u32 first_point, step;  // point i is the corpus's vector first_point + i * step
  u32 columns;            // vectors in the corpus
  u32 splits;             // blocks that share the points for the same queries
  u32 lane_shift;         // prepare_points.cu: a point has 2^lane_shift lanes
  u32 k, capacity;        // a list has `capacity` slots
  u32 sample_step;
  u32 only_if;  // unless 0, the word of its Counters that must not be 0 for a query to be scored
  Strided<2> mask;      // [query, vector]; its first stride is 0 if it is the same for all
  Strided<1> notes;     // Notes
  u8* frame;            // Frame
  u8* terms;            // a float32 for each vector of the corpus
  Vectors halves;       // where prepare_points.cu puts the points
  Strided<1> operands;  // the queries in the frame, as float16
  Strided<1> threshold, threshold_place;  // the sample's entry that others must reach
  Strided<1> overflow, overflow_place;    // its entry that stands for more than a list holds
  Strided<1> bounds, candidates;          // lists of upper bounds, and their vectors
  Strided<1> scores, listed;              // all scores or a list of them, and their vectors
  TensorMap point_map, query_map;         // for TMA

  DEVICE u32 column(u32 point) const { return first_point + point * step; }
  DEVICE float* term(u32 column) const { return reinterpret_cast<float*>(terms) + column; }
  DEVICE Notes* notes_of(u32 query) const { return notes.at<Notes>(query); }
  DEVICE u32 padded() const { return divide_up(points.dimensions, kPadding) * kPadding; }

  DEVICE bool allows(u32 query, u32 column) const {
    return !mask || ptx::load(mask.at<u8>(query, column));
  }

  DEVICE bool is_wanted(u32 query) const {
    return query < queries.count && (!only_if || ptx::load(notes.at<u32>(query) + only_if)) &&
           !gives_up(query);
  }

  // If the sample tells that a query's candidates would overflow, marks them so at once.
  DEVICE bool gives_up(u32 query) const {
    if (!overflow) return false;
    const u32 column = ptx::load(overflow_place.at<u32>(query)) * sample_step;
    const float least = margin_of(query).lower(threshold_of(query).value, ptx::load(term(column)));
    if (!(ptx::load(overflow.at<float>(query)) > least)) return false;
    ptx::store(&notes_of(query)->candidates, capacity + 1);
    return true;
  }

  DEVICE Margin margin_of(u32 query) const {
    const Margin* margin = &notes_of(query)->margin;
    return {ptx::load(&margin->reach), ptx::load(&margin->slope), ptx::load(&margin->floor)};
  }

  DEVICE Threshold threshold_of(u32 query) const {
    return {ptx::load(threshold.at<float>(query)),
            ptx::load(threshold_place.at<u32>(query)) * sample_step};
  }
};

// A block's kQueries queries, and its share of the tiles of points. Whole warps construct it.
template <u32 kQueries, u32 kTilePoints>
struct Share {
  u32 query, first_tile, tiles;

  DEVICE explicit Share(const SearchParams& p) {
    const u32 groups = divide_up(p.queries.count, kQueries);
    const u32 all = divide_up(p.points.count, kTilePoints), each = divide_up(all, p.splits);
    query = ptx::block() % groups * kQueries;
    first_tile = lesser(ptx::block() / groups * each, all);
    bool wanted = false;
#pragma unroll
    for (u32 i = 0; i < kQueries; i += 32) wanted |= p.is_wanted(query + (i + lane()) % kQueries);
    tiles = ptx::ballot(wanted) ? lesser(each, all - first_tile) : 0;
  }

  DEVICE u32 point(u32 tile) const { return (first_tile + tile) * kTilePoints; }
};
