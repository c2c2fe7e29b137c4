// The threshold epilogue of sm90_filter.cu, where a thread has 128 products a tile and little time
// for each.
#pragma once

#include "arch/sm90a.cuh"
#include "search/bound.cuh"

constexpr bool kBounded = BOUNDED;  // the products are upper bounds, and not the scores themselves
constexpr bool kThresholded = THRESHOLDED;
constexpr bool kListsNan = LISTS_NAN;

constexpr u32 kTilePoints = 256;
constexpr u32 kRun = 8, kRuns = 64 / kRun;  // a thread's products of one query, tested together
constexpr u32 kCandidateRuns = 64;          // runs that a warp can put aside
// Nearly a run for each lane. On an H100, 1024 queries on an index of 1M x 128 take 782
// microseconds, and 860 with 1.
constexpr u32 kWorthListing = 26;

struct alignas(16) Query {
  Threshold threshold;
  u32 end = 0;  // of the columns that it wants
  float reach = 0;

  DEVICE Query(const SearchParams& p, u32 query) {
    if (!p.is_wanted(query)) return;
    if (kThresholded) threshold = kBounded ? bounded_threshold(p, query) : p.threshold_of(query);
    if (kBounded) reach = p.margin_of(query).reach;
    if (!kBounded || ptx::load(counter(p, query)) <= p.capacity)
      end = p.first_point + p.points.count;
  }

  // The counter of a query's list.
  static DEVICE u32* counter(const SearchParams& p, u32 query) {
    return kBounded ? &p.notes_of(query)->candidates : &p.notes_of(query)->counters.passed;
  }

  DEVICE bool passes(float x) const {
    return kListsNan ? threshold.passes(x) : threshold.passes_as_number(x);
  }
};

struct alignas(8) Run {
  float products[kRun];
  u32 origin;  // its tile, its number in its thread, and that thread's lane
};

// What a warp has to itself, and so needs no barrier for.
struct WarpMemory {
  float point_terms[kTilePoints];
  Query queries[16];
  Run candidates[kCandidateRuns];
};

// A thread has two queries. Run r belongs to query r % 2, and these locate its element i.
DEVICE u32 product_of(u32 run, u32 i) {
  return run / 2 * 2 * kRun + i / 2 * 4 + run % 2 * 2 + i % 2;
}
DEVICE u32 point_of(u32 run, u32 i, u32 lane) {
  return run / 2 * 4 * kRun + i / 2 * 8 + lane % 4 * 2 + i % 2;
}
DEVICE u32 query_of(u32 run, u32 lane) { return run % 2 * 8 + lane / 4; }

// A warp's runs whose best score passed the threshold. They are put aside whole, without a branch,
// and looked into later, a lane to each.
class CandidateBuffer {
 public:
  DEVICE CandidateBuffer(const SearchParams& p, WarpMemory& memory, u32 first_query)
      : p_(p), memory_(memory), first_query_(first_query) {}

  // Takes the runs whose bits are set in `hits`.
  DEVICE void take(const float (&products)[128], u32 hits, u32 column) {
#pragma unroll 1
    while (ptx::ballot(hits)) {
      const u32 thread_hits = ptx::popcount(hits), stop = count_ + inclusive_warp_sum(thread_hits);
      const u32 taken = stop <= kCandidateRuns ? hits : 0;
      const u32 origin = column / kTilePoints << 9 | lane();
      u32 address = ptx::shared_address(memory_.candidates + (stop - thread_hits));
#pragma unroll
      for (u32 run = 0; run < 2 * kRuns; ++run) {
        const auto at = [&](u32 i) { return products[product_of(run, i)]; };
        ptx::append_if<sizeof(Run)>(taken & 1 << run, address,
                                    {at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)},
                                    origin | run << 5);
      }
      count_ = ptx::warp_max(stop <= kCandidateRuns ? stop : count_);
      if (!ptx::ballot(hits ^= taken)) break;
      list_all();
    }
    if (count_ >= kWorthListing) start_listing();
  }

  DEVICE void list_all() {
#pragma unroll 1
    while (count_) start_listing(), finish_listing();
  }

  // Call it before the next `take`, and as late as can be: it waits for L2's answer.
  DEVICE void finish_listing() {
    ptx::sync_warp();  // other lanes may still be reading a query that this one closes
    if (passed_) {
      const Examined run = examine();
      float* values = (kBounded ? p_.bounds : p_.scores).at<float>(first_query_ + run.number);
      u32* columns = (kBounded ? p_.candidates : p_.listed).at<u32>(first_query_ + run.number);
      if (place_ + ptx::popcount(passed_) > p_.capacity) {
        memory_.queries[run.number].end = passed_ = 0;
      }
#pragma unroll 1
      for (; passed_; ++place_) {
        const u32 i = ptx::highest_bit(passed_);
        ptx::store(values + place_, run.score(i));
        ptx::store(columns + place_, run.point_at(i));
        passed_ ^= 1 << i;
      }
    }
    ptx::sync_warp();
  }

 private:
  struct Examined {
    const Run& run;
    u32 number, column, point;  // of its query in the warp, its tile, and its first element

    DEVICE float score(u32 i) const { return run.products[i]; }
    DEVICE u32 point_at(u32 i) const { return point + point_of(0, i, 0); }
  };

  // This lane's run among those being listed.
  DEVICE Examined examine() const {
    const Run& run = memory_.candidates[count_ + lane()];
    const u32 column = (run.origin >> 9) * kTilePoints,
              number = query_of(run.origin >> 5, run.origin % 32);
    const u32 point = column + point_of(run.origin >> 5 & 15, 0, run.origin % 32);
    return {run, number, column, point};
  }

  // Tests the last 32 runs, and asks for slots in their queries' lists.
  DEVICE void start_listing() {
    const u32 taken = lesser(count_, 32u);
    count_ -= taken;
    ptx::sync_warp();
    if (lane() >= taken) return;
    const Examined run = examine();
    Query query = memory_.queries[run.number];
    query.threshold.reach(run.column);
#pragma unroll
    for (u32 i = 0; i < kRun; ++i) {
      passed_ |= (query.passes(run.score(i)) & (run.point_at(i) < query.end)) << i;
    }
    if (passed_)
      place_ =
          ptx::global_add(Query::counter(p_, first_query_ + run.number), ptx::popcount(passed_));
  }

  const SearchParams& p_;
  WarpMemory& memory_;
  const u32 first_query_;
  u32 count_ = 0;
  u32 passed_ = 0, place_ = 0;  // this lane's scores to list, and the first slot for them
};

// A bit for each run whose best score passes.
DEVICE u32 hits_among(const float (&products)[128], const Query (&queries)[2]) {
  u32 hits = 0;
#pragma unroll
  for (u32 run = 0; run < 2 * kRuns; ++run) {
    float best = products[product_of(run, 0)];
#pragma unroll
    for (u32 i = 1; i < kRun; ++i) {
      const float next = products[product_of(run, i)];
      best = kListsNan ? ptx::maximum(best, next) : ptx::greater_number(best, next);
    }
    if (queries[run % 2].passes(best)) hits |= 1 << run;
  }
  return hits;
}
