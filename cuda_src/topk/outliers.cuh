// The few rows that are far longer than the rest, in a ragged batch too large for clusters.
//
// A second launch gives each of them a large cluster, while the first works on the others. Both
// read all of the rows' windows, and so agree on them without asking each other.
#pragma once

#include "topk/out_of_line.cuh"

// The whole block takes part in every call.
class Outliers {
 public:
  static DEVICE bool include(const Params& p, Window window) {
    const u32 row_weight = weight(window);
    if (row_weight <= p.plan.helping.outlier_weight) return false;
    const u32 least = least_threshold(p);
    return row_weight > least && exceeds_threshold(SharedParams(p), row_weight, least);
  }

  // The row of the outlier with this number, or p.rows if there are fewer.
  static DEVICE u32 row(const Params& p, u32 number) {
    Outliers all(p);
    const u32 threshold = all.find_threshold(least_threshold(p), ~0u);
    if (number >= all.sums_.total) return p.rows;
    u32 at = all.sums_.before, found = ~0u;
    all.each_weight(
        [&](u32 row, u32 weight) { found = weight > threshold && at++ == number ? row : found; });
    return all.block_.min_threads(found);
  }

 private:
  // On an H100, 127 rows of 10,000 and one of 200,000 take 12.7 microseconds, and 31.3 with 30.
  static constexpr u32 kTimesTheMean = 3;

  DEVICE explicit Outliers(const Params& p)
      : p_(p), first_weight_(weight(p.window(lesser(ptx::thread(), p.rows - 1)))) {}

  static COLD bool exceeds_threshold(SharedParams<Params> p, u32 row_weight, u32 least) {
    return row_weight > Outliers(*p).find_threshold(least, row_weight);
  }

  // In units that let weights add up in 32 bits.
  static DEVICE u32 weight(Window window) { return window.length() / kOutlierUnit; }

  // The mean is that of 32 rows from all over the batch, which a warp finds without a barrier.
  static DEVICE u32 least_threshold(const Params& p) {
    const u32 sum = ptx::warp_sum(weight(p.window(lane() * p.rows / 32)));
    return greater(p.plan.helping.outlier_weight, sum * kTimesTheMean / 32);
  }

  template <class F>
  DEVICE void each_weight(F f) const {
    if (ptx::thread() < p_.rows) f(ptx::thread(), first_weight_);
#pragma unroll 1
    for (u32 row = ptx::thread() + ptx::threads(); row < p_.rows; row += ptx::threads())
      f(row, weight(p_.window(row)));
  }

  // Doubles the weight that outliers exceed until there is a cluster for each, or it is `enough`.
  DEVICE u32 find_threshold(u32 threshold, u32 enough) {
#pragma unroll 1
    for (; threshold < enough; threshold *= 2) {
      u32 count = 0;
      each_weight([&](u32, u32 weight) { count += weight > threshold; });
      sums_ = block_.sum_threads(count);
      if (sums_.total <= p_.plan.helping.most_outliers) break;
    }
    return threshold;
  }

  const Params& p_;
  const u32 first_weight_;  // that of this thread's first row
  Block block_;
  Sums sums_ = {};  // of the outliers among each thread's rows
};
