// Estimates from a sample of a row. They affect only speed: the kernels recover from a wrong one.
// Every block of a group draws the same sample, and so reaches the same estimate without asking.
#pragma once

#include "topk/radix_select.cuh"
#include "topk/row.cuh"

constexpr u32 kMaxSamples = 4;  // vectors to a thread
constexpr u32 kSampleRun = 4;   // neighbouring vectors that are sampled together

// The first vector of run `index` of a sample: from a scrambled place in its `stretch` of the row,
// which is a fraction of 2^32. The row's first and last run may not be whole, and are left out.
DEVICE u32 sampled(const Row& row, u32 index, u32 stretch, u32 seed) {
  u32 noise = (index + seed) * 0x9e3779b1;
  noise = (noise ^ noise >> 15) * 0x85ebca6b;
  const u32 place = index * stretch + ptx::multiply_high(noise, stretch);
  return (1 + ptx::multiply_high(place, row.vectors / kSampleRun - 2)) * kSampleRun;
}

// How many of the k best among `all` a sample of `size` holds: the mean, plus some deviations.
DEVICE u32 expected_rank(u32 k, u32 all, u32 size, float deviations) {
  const float mean = ptx::divide(float(k * size), float(all));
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
    const BlockGroup unused = {};
    Cluster cluster(p, unused);
    const Cut cut = radix_select(*this, {rank, kAbsent, 0, rank / 8, false, false}, cluster);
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

// Estimates a long row's threshold: a key that somewhat more than k vectors probably beat.
class Sample {
 public:
  // Starts the loads.
  DEVICE Sample(const Params& p, const Row& row) {
    // About 2k vectors would pass anyway, and a threshold costs as much as 512 more in each block.
    if (row.vectors <= 2 * row.need() + 512 * row.group.blocks.value) return;
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i * p.plan.sample_stride * ptx::threads() >= row.vectors) break;
      const u32 run = sampled(row, ptx::thread() / kSampleRun, p.plan.sample_stretch, i << 8);
      const u32 vector = run + ptx::thread() % kSampleRun;
      raw_[i] = kBlocks ? row.canonical_vector(p, vector) : ptx::load_vector(row.base + vector);
      each_ = i + 1;
    }
  }

  // Keys below the result are candidates.
  DEVICE u32 bound(const Params& p, const Row& row) const {
    if (each_ == 0) return kAbsent;
    BestKeys best = {each_, {}};
#pragma unroll
    for (u32 i = 0; i < kMaxSamples; ++i) {
      if (i >= each_) break;
      const Vec scores = kBlocks ? raw_[i] : Codec(p.largest).canonical(raw_[i]);
      best.keys[i] = best_key(each_word(scores, Codec::to_keys));
    }
    // A miss costs a second read. The 3 is for small means, whose tails are longer.
    return best.bound(p, expected_rank(row.k, row.vectors, each_ * ptx::threads(), 4) + 3);
  }

 private:
  u32 each_ = 0;
  Vec raw_[kMaxSamples] = {};
};

// Makes a RadixSelect::guess for a row in registers. The last warp does so while the row arrives.
// With the guess, 4096 rows of 16,384 bfloat16 take 55.5 microseconds on an H100, and without it
// 61.9.
class Probe {
 public:
  // In float16, kGuessSpan is a quarter of an octave: too narrow to hit.
  static constexpr bool kUseful = kDtype != Dtype::float16;

  // Starts the loads. If k is much of the row, the k-th tends to lie among many small exponents.
  DEVICE Probe(const Params& p, const Row& row)
      : active_(kUseful && !kBlocks && row.vectors >= kSize && 2 * row.length >= 5 * row.k) {
    if (!probes()) return;
#pragma unroll
    for (u32 i = 0; i < kSize / 32; ++i) {
      // Steps of the golden ratio spread evenly, and fall in with no period.
      const u32 place = (32 * i + lane()) * 0x9e3779b1;
      raw_[i] = ptx::load_vector(row.base + (1 + ptx::multiply_high(place, row.vectors - 2)));
    }
  }

  // Finds which of four steps behind the sample's best holds its estimate of the k-th, and centres
  // the span there. A barrier must follow.
  DEVICE void share(const Row& row, Codec codec) const {
    if (!probes()) return;
    // The best one or two alone may lie octaves from their neighbours, as they do around zero.
    const u32 ahead = expected_rank(row.k, row.length, kUsed, 0), rank = greater(ahead + 1, 3u);
    u32 keys[kUsed / 32], best = kAbsent, counts = 0;  // a byte each
#pragma unroll
    for (u32 i = 0; i < kUsed / 32; ++i) {
      keys[i] = codec.keys(raw_[i % 2].word[i / 2]) & kAbsent;
      best = lesser(best, keys[i]);
    }
    best = ptx::warp_min(best);
    for_each(keys, [&](u32 key) {
      const u32 steps = (key - best) / kStep;
      counts += steps < 4 ? 0x01010101u << 8 * steps : 0;
    });
    counts = ptx::warp_sum(counts);
    u32 steps = 0;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) steps += (counts >> 8 * i & 0xff) < rank;
    // With none of the sample ahead of it, the k-th is nearer to the step's start.
    const u32 start = best + steps * kStep + (ahead ? kStep / 2 : 0) - kGuessSpan / 2;
    if (lane() == 0) header().guess = steps < 4 && start <= kAbsent - kGuessSpan ? start : 0;
  }

  DEVICE u32 guess() const { return active_ ? header().guess : 0; }

 private:
  static constexpr u32 kSize = 64, kUsed = 7 * 32, kStep = kGuessSpan * 3 / 8;

  DEVICE bool probes() const { return active_ && ptx::thread() + 32 >= ptx::threads(); }

  const bool active_;
  Vec raw_[kSize / 32] = {};
};
