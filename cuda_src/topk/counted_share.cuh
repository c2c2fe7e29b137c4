// A block's share of a row that its scorer has counted, compared with one of the histogram's bins.
//
// It is a `Held` (see radix_select.cuh) of which shared memory has only the codes. A warp reads the
// scores of its own lanes' runs, so its codes need no barrier. The row starts on a vector, and its
// last vector is written whole.
#pragma once

#include "topk/histogram.cuh"
#include "topk/share_reader.cuh"

class CountedShare {
 public:
  using Handle = u32;
  static constexpr u32 kKeysPerVector = 4, kCodeWords = 1;
  static constexpr bool kHasMoreCodes = true;

  // The codes of a run are a byte, half a word or whole words.
  DEVICE CountedShare(const Params& p, const Row& row) : p_(p), row_(row) {
    const u32 vectors = row.last - row.first, least = divide_up(vectors, kThreads);
    const u32 words = divide_up(least, 4);  // an odd number spreads a warp's reads over all banks
    const u32 length = least <= 2 ? least : 4 * (words > 4 ? words | 1 : words);
    const u32 first = lesser(ptx::thread() * length, vectors), start = warp() * 32 * length;
    run_ = {ptx::computed_now(first), ptx::computed_now(lesser(length, vectors - first))};
    keys_ = ptx::computed_now(lesser(4 * run_.count, row.length - 4 * (row.first + first)));
    place_ = ptx::computed_now(start + lane());
    left_ = ptx::computed_now(lesser(start + 32 * length, vectors) - place_);
    from_ = ptx::computed_once(row.base + row.first + place_);
  }

  // The memory for Finalists. The codes follow it.
  DEVICE u32* room() const { return shared_at<u32>(p_.plan.bins_at); }

  DEVICE void start_loads() {
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) load(i, i);
  }

  // Reads the rest of the share, and makes its codes.
  DEVICE void compare(u32 bin) {
    const float unit = p_.largest ? 1 : -1;
#pragma unroll 1
    for (u8* to = codes() + place_; left_ > 0; to += 32 * kLoads) {
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        if (i32(32 * i) >= left_) break;
        const auto pair = [&](u32 at) {
          const u32* scores = scores_[i].word + at;
          return ScoreHistogram::bins_of(ptx::as_float(scores[0]), ptx::as_float(scores[1]), unit);
        };
        to[32 * i] = codes_of_bins(Words<2>{{pair(0), pair(2)}}, bin);
        load(i, kLoads + i);
      }
      left_ -= 32 * kLoads, from_ += 32 * kLoads;
    }
    ptx::sync_warp();
  }

  DEVICE Run run(u32) const { return run_; }
  DEVICE u32 code_word(Run run, u32 at, u32) const { return further_code_word(run, at, 0, true); }

  DEVICE u32 further_code_word(Run run, u32 at, u32, bool) const {
    const u32 word = reinterpret_cast<const u32*>(codes())[(run.first + at) / 4];
    return word >> run.first % 4 * 8 & ~0u >> (32 - 2 * lesser(keys_ - 4 * at, 16u));
  }

  DEVICE u32 column(u32 handle) const { return ShareReader(row_).column(handle); }
  DEVICE u32 key(u32 handle) const { return row_.key(p_, column(handle)); }

 private:
  // The vectors that a thread has in flight. On an H100, a step of 64 x 40,000 takes 133
  // microseconds, and as long with 2.
  static constexpr u32 kLoads = 4;

  DEVICE u8* codes() const { return reinterpret_cast<u8*>(room() + kWideBins); }

  DEVICE void load(u32 slot, u32 step) {
    if (i32(32 * step) < left_) scores_[slot] = ptx::load_vector(from_ + 32 * step);
  }

  const Params& p_;
  const Row& row_;
  Run run_;
  u32 keys_;         // of the run, as far as they lie in the row
  u32 place_;        // of the first vector that this thread loads
  i32 left_;         // the warp's vectors, from the next that this thread loads on
  const Vec* from_;  // that one
  Vec scores_[kLoads];
};
