// Estimates from a sample of a row. They affect only speed: the kernels recover from a wrong one.
// Every block of a cluster draws the same sample, and so reaches the same estimate without asking.
#pragma once

#include "topk/radix_select.cuh"
#include "topk/row.cuh"

constexpr u32 kMaxSamples = 4;  // vectors to a thread

// Vector `index` of a sample of `size`, taken in runs of kRun neighbours: one run from a scrambled
// place in each of equal stretches. The row's first and last run may not be whole, and are left
// out.
template <u32 kRun>
DEVICE const Vec* sampled(const Row& row, u32 index, u32 size) {
  const u32 stretch = ~0u / (size / kRun);  // places are fractions of 2^32
  u32 noise = index / kRun * 0x9e3779b1;
  noise = (noise ^ noise >> 15) * 0x85ebca6b;
  const u32 place = index / kRun * stretch + ptx::multiply_high(noise, stretch);
  return row.base + ((1 + ptx::multiply_high(place, row.vectors / kRun - 2)) * kRun + index % kRun);
}

// How many of the row's k best vectors a sample of `size` holds: the mean, plus some deviations.
DEVICE u32 expected_rank(const Row& row, u32 size, float deviations) {
  const float mean = ptx::divide(float(row.k * size), float(row.vectors));
  return u32(mean + deviations * ptx::square_root(mean));
}

// The best key of each of a few vectors, or sets of vectors, in each thread.
struct BestKeys {
  static constexpr bool kGuesses = false;

  u32 count;
  u32 keys[kMaxSamples];

  template <class F>
  DEVICE void each_vector(F f) const {
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= count) break;
      const u32 words[1] = {keys[i] | ~kAbsent};
      f(words);
    }
  }

  // At least `rank` of the keys are below the result, unless it is kAbsent.
  DEVICE u32 bound(const Params& p, u32 rank) const {
    Cluster cluster(p);  // a radix select of one block's keys uses neither
    Block block;
    const Cut cut = radix_select(*this, {rank, kAbsent, 0, rank / 8, false, false}, cluster, block);
    return cut.state == Cut::found ? cut.key + 1 : kAbsent;
  }
};

// A bound that k of the vectors from `from` to the share's end are sure to beat. It reads them all.
COLD u32 certain_bound(const Params& p, const Row& saved_row, u32 from) {
  const Row row = saved_row;
  const Codec codec(p.largest);
  BestKeys best = {kMaxSamples, {kAbsent, kAbsent, kAbsent, kAbsent}};
#pragma unroll 1
  for (u32 place = from + ptx::thread(); place < row.whole_last;
       place += kMaxSamples * ptx::threads()) {
    Vec raw[kMaxSamples] = {};
    const auto each = [&](auto f) {
#pragma unroll
      for (u32 i = 0; i < kMaxSamples; ++i) {
        if (row.is_whole(place + i * ptx::threads())) f(i);
      }
    };
    each([&](u32 i) { raw[i] = ptx::load_vector_once(row.base + (place + i * ptx::threads())); });
    each([&](u32 i) { best.keys[i] = lesser(best.keys[i], best_key(codec.keys(raw[i]))); });
  }
  return best.bound(p, row.k);
}

// For long rows: a key that somewhat more than k vectors probably beat.
class Sample {
 public:
  static DEVICE void prefetch(const Params& p, const Row& row) {
    each_address(p, row, [](u32, const Vec* address) { ptx::prefetch_vector(address); });
  }

  // Starts the loads.
  DEVICE Sample(const Params& p, const Row& row) {
    each_ = each_address(p, row,
                         [&](u32 i, const Vec* address) { raw_[i] = ptx::load_vector(address); });
  }

  // Keys below the result are candidates.
  DEVICE u32 bound(const Params& p, const Row& row, Codec codec) const {
    if (each_ == 0) return kAbsent;
    BestKeys best = {each_, {}};
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each_) break;
      best.keys[i] = best_key(codec.keys(raw_[i]));
    }
    // A miss costs a second read. The 3 is for small means, whose tails are longer.
    return best.bound(p, expected_rank(row, each_ * ptx::threads(), 4) + 3);
  }

 private:
  // Calls f(i, address) for this thread's samples, and returns their number.
  template <class F>
  static DEVICE u32 each_address(const Params& p, const Row& row, F f) {
    // About 2k vectors would pass anyway, and a threshold costs as much as 512 more in each block.
    if (row.vectors <= 2 * row.need() + 512 * p.plan.cluster) return 0;
    const u32 each =
        lesser(divide_up(row.vectors, p.plan.sample_stride * ptx::threads()), kMaxSamples);
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each) break;
      f(i, sampled<4>(row, i * ptx::threads() + ptx::thread(), each * ptx::threads()));
    }
    return each;
  }

  u32 each_ = 0;
  Vec raw_[kMaxSamples] = {};
};

// For short rows in a cluster, where every round is an exchange: a RadixSelect::guess.
class Probe {
 public:
  // In float16, kGuessSpan is a quarter of an octave: too narrow to hit.
  static constexpr bool kUseful = kClustered && kDtype != Dtype::float16;

  // Starts the loads.
  DEVICE explicit Probe(const Row& row)
      : active_(kUseful && ptx::threads() >= kSize && row.vectors >= greater(2 * row.k, kSize)) {
    if (active_ && ptx::thread() < kSize)
      raw_ = ptx::load_vector(sampled<1>(row, ptx::thread(), kSize));
  }

  // A barrier must come between this and `guess`.
  DEVICE void share(Codec codec) const {
    if (active_ && ptx::thread() < kSize) {
      reinterpret_cast<u32*>(header().spare)[ptx::thread()] = best_key(codec.keys(raw_));
    }
  }

  // A span that starts a little ahead of the best key seen, if it holds enough of the sample.
  DEVICE u32 guess(const Row& row) const {
    if (!active_) return 0;
    const u32 enough = expected_rank(row, kSize, 1) + 2;  // a miss costs just a round
    const Vec keys = header().spare[lane()];
    u32 best = kAbsent, inside = 0;
    for_each(keys.word, [&](u32 key) { best = lesser(best, key); });
    const u32 start = ptx::warp_min(best) - kGuessSpan * 3 / 8;
    for_each(keys.word, [&](u32 key) { inside += key - start < kGuessSpan; });
    return ptx::warp_sum(inside) >= enough && start <= kAbsent - kGuessSpan ? start : 0;
  }

 private:
  static constexpr u32 kSize = sizeof(Header::spare) / sizeof(u32);

  const bool active_;
  Vec raw_ = {};
};
