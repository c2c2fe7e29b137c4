// Guesses, from a sample of a long row, a key that somewhat more than k vectors beat.
// The guess affects only speed: long_rows.cu recovers from one that is too strict or too lax.
#pragma once

#include "row.cuh"
#include "select.cuh"

constexpr u32 kMaxSamples = 4;  // vectors to a thread
constexpr u32 kSampleRun = 4;   // neighbouring vectors sampled together

// Every block of a cluster draws the same sample, and so gets the same bound without asking.
class Sample {
 public:
  static constexpr bool kBounded = false;

  static DEVICE void prefetch(const Params& p, const Row& row) {
    each_address(p, row, [](u32, const Vec* address) { ptx::prefetch_vector(address); });
  }

  // Starts the loads.
  DEVICE Sample(const Params& p, const Row& row) {
    each_ = each_address(p, row, [&](u32 i, const Vec* address) { raw_[i] = ptx::load_vector(address); });
  }

  // Keys below the result are candidates.
  DEVICE u32 bound(const Params& p, const Row& row, Codec codec, Cluster& cluster) {
    if (each_ == 0) return kAbsent;
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each_) break;
      best_[i] = best_key(codec.keys(raw_[i])) | ~kAbsent;
    }
    // How many of the row's k best vectors are in the sample: allow four deviations over the mean.
    const u32 size = each_ * ptx::threads();
    const float mean = float(p.k) * float(size) / float(row.vectors);
    const u32 rank = lesser(u32(mean + 4 * ptx::square_root(mean)) + 3, size);
    return find_cut(*this, {rank, kAbsent, rank / 8, false, false}, cluster).key + 1;
  }

  template <class F>
  DEVICE void each_vector(F f) const {
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each_) break;
      const u32 words[1] = {best_[i]};
      f(words);
    }
  }

 private:
  // Calls f(i, address) for this thread's samples, and returns their number.
  template <class F>
  static DEVICE u32 each_address(const Params& p, const Row& row, F f) {
    if (row.vectors <= p.capacity * p.cluster) return 0;  // all fit, so no threshold is needed
    const u32 each = lesser(divide_up(row.vectors, p.sample_stride * ptx::threads()), kMaxSamples);
    // One run from a scrambled place in each of equal stretches; places are fractions of 2^32.
    // The row's first and last run are left out, as they may not be whole.
    const u32 stretch = ~0u / (each * ptx::threads() / kSampleRun);
    const u32 runs = row.vectors / kSampleRun - 2;
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each) break;
      const u32 index = (i * ptx::threads() + ptx::thread()) / kSampleRun;
      const u32 place = index * stretch + ptx::multiply_high(scramble(index), stretch);
      const u32 run = 1 + ptx::multiply_high(place, runs);
      f(i, row.base + (run * kSampleRun + ptx::thread() % kSampleRun));
    }
    return each;
  }

  static DEVICE u32 scramble(u32 x) {
    x *= 0x9e3779b1;
    return (x ^ x >> 15) * 0x85ebca6b;
  }

  u32 each_ = 0;
  Vec raw_[kMaxSamples] = {};
  u32 best_[kMaxSamples] = {};
};
