// The few rows of a ragged batch that are far longer than the rest.
//
// A second launch gives each of them a large cluster, while the first works on the others. Both
// read all of the rows' windows, and so agree on them without asking each other.
#pragma once

#include "common/block.cuh"
#include "topk/params.cuh"

// The whole block takes part in every call.
class Outliers {
 public:
  static DEVICE bool include(const Params& p, Window window) {
    const u32 own = weight(window);
    return own > p.plan.ragged.outlier_weight && exceeds_threshold(p, own);
  }

  // The row of the outlier with this number, or p.rows if there are fewer.
  static COLD u32 row(const Params& p, u32 number) {
    Outliers all(p);
    const u32 threshold = all.find_threshold(~0u);
    if (number >= all.sums_.total) return p.rows;
    u32 at = all.sums_.before, found = ~0u;
    all.each_weight(
        [&](u32 row, u32 weight) { found = weight > threshold && at++ == number ? row : found; });
    return all.block_.min_threads(found);
  }

 private:
  static constexpr u32 kTimesTheMean = 3;

  DEVICE explicit Outliers(const Params& p) : p_(p) {}

  static COLD bool exceeds_threshold(const Params& p, u32 own) {
    return own > Outliers(p).find_threshold(own);
  }

  // In units that let a batch's weights add up in 32 bits.
  static DEVICE u32 weight(Window window) { return window.length() / kOutlierUnit; }

  template <class F>
  DEVICE void each_weight(F f) const {
#pragma unroll 1
    for (u32 row = ptx::thread(); row < p_.rows; row += ptx::threads())
      f(row, weight(p_.window(row)));
  }

  // Doubles the weight that outliers exceed until there is a cluster for each, or it is `enough`.
  DEVICE u32 find_threshold(u32 enough) {
    u32 sum = 0;
    each_weight([&](u32, u32 weight) { sum += weight; });
    u32 threshold =
        greater(p_.plan.ragged.outlier_weight, block_.total(sum) / p_.rows * kTimesTheMean);
#pragma unroll 1
    for (; threshold < enough; threshold *= 2) {
      u32 count = 0;
      each_weight([&](u32, u32 weight) { count += weight > threshold; });
      sums_ = block_.sum_threads(count);
      if (sums_.total <= p_.plan.ragged.most_outliers) break;
    }
    return threshold;
  }

  const Params& p_;
  Block block_;
  Sums sums_ = {};  // of the outliers among each thread's rows
};
