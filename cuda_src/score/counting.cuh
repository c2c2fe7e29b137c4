// How a scorer keeps the rows' histograms: a block counts an item's scores in shared memory, and
// then adds those counts to the rows' own. Without p.histograms, it does nothing.
#pragma once

#include "arch/sm90a.cuh"
#include "common/bins.cuh"
#include "score/schedule.cuh"

// The block's first kThreads threads call `put` and `flush`.
template <u32 kThreads>
class Counting {
 public:
  DEVICE explicit Counting(const ScoreParams& p) : p_(p) {}

  // Clears the block's histograms, and its share of the rows'. Nothing makes the other blocks wait
  // for that, but they have keys to load and score first: see common/bins.cuh. Any
  // kClearing consecutive threads call it.
  template <u32 kClearing>
  DEVICE void clear() const {
    if (!p_.histograms) return;
    const u32 thread = ptx::thread() % kClearing;
#pragma unroll 1
    for (u32 row = ptx::block(); row < p_.sequences * p_.queries; row += ptx::blocks()) {
#pragma unroll
      for (u32 i = 0; i < kWords; i += kClearing)
        ptx::store_atomically(p_.histograms.at<u64>(0, row) + thread + i, 0);
    }
#pragma unroll 1
    for (u32 i = thread; i < p_.unit_queries * kWords / 2; i += kClearing)
      reinterpret_cast<Vec*>(words(0))[i] = {};
  }

  // `scores` is the query's row of those. Every key of a tile is put, even outside the window,
  // since the select reads whole vectors.
  DEVICE void put(u32 query, float* scores, u32 column, bool inside, float score) const {
    if (!p_.histograms) return;
    if (!inside) return ptx::store(scores + column, score);
    histogram(query).count(ScoreHistogram::bins_of(score, 0, flipped(1, p_.flip)) & 0xffff);
  }

  // `sync` is the threads' barrier. Another must come before the next `put`.
  template <class Barrier>
  DEVICE void flush(const Item& item, Barrier sync) const {
    if (!p_.histograms) return;
    sync();
#pragma unroll 1
    for (u32 query = 0; query < item.queries(p_); ++query) {
      u64* row = p_.histograms.at<u64>(item.sequence, item.query + query);
#pragma unroll
      for (u32 first = 0; first < kWords; first += kThreads) {
        const u32 i = first + ptx::thread();
        if (const u64 four = first + kThreads <= kWords || i < kWords ? words(query)[i] : 0)
          ptx::global_add(row + i, four), words(query)[i] = 0;
      }
    }
  }

 private:
  static constexpr u32 kWords = sizeof(ScoreHistogram) / sizeof(u64);

  DEVICE ScoreHistogram& histogram(u32 query) const {
    return reinterpret_cast<ScoreHistogram*>(ptx::shared_memory() + p_.histograms_at)[query];
  }
  DEVICE u64* words(u32 query) const { return reinterpret_cast<u64*>(&histogram(query)); }

  const ScoreParams& p_;
};
