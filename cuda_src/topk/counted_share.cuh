// A block's share of a row whose bins the scorer has stored, compared with one of those bins.
//
// It is a `Held` (see radix_select.cuh) of which shared memory has only the codes. A warp reads the
// bins of its own lanes' runs, so its codes need no barrier. The row starts on a vector.
#pragma once

#include "topk/histogram.cuh"
#include "topk/share_reader.cuh"

class CountedShare {
 public:
  using Handle = u32;
  static constexpr u32 kKeysPerVector = 8, kCodeWords = 1;
  static constexpr bool kHasMoreCodes = true;

  // `bins` are the row's. A run is one vector of them, or whole words of codes.
  DEVICE CountedShare(const Params& p, const Row& row, const Vec* bins) : p_(p), row_(row) {
    const u32 vectors = divide_up(row.last - row.first, 2), least = divide_up(vectors, kThreads);
    const u32 words = divide_up(least, 2);  // an odd number spreads a warp's reads over all banks
    length_ = least <= 1 ? 1 : 2 * (words > 4 ? words | 1 : words);
    const u32 first = lesser(ptx::thread() * length_, vectors), start = warp() * 32 * length_;
    run_ = {ptx::computed_now(first), ptx::computed_now(lesser(length_, vectors - first))};
    place_ = ptx::computed_now(start + lane());
    left_ = ptx::computed_now(lesser(start + 32 * length_, vectors) - place_);
    from_ = ptx::computed_once(bins + row.first / 2 + place_);
  }

  // The memory for Finalists. The codes follow it.
  DEVICE u32* room() const { return shared_at<u32>(p_.plan.bins_at); }

  DEVICE void start_loads() {
#pragma unroll
    for (u32 i = 0; i < kLoads; ++i) load(i, i);
  }

  // Reads the rest of the share, and makes its codes.
  DEVICE void compare(u32 bin) {
    if (length_ == 1) {
      first_word_ = left_ > 0 ? codes_of_bins(bins_[0], bin) : 0;
      return;
    }
#pragma unroll 1
    for (u16* to = codes() + place_; left_ > 0; to += 32 * kLoads) {
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) {
        if (i32(32 * i) < left_) to[32 * i] = codes_of_bins(bins_[i], bin);
      }
#pragma unroll
      for (u32 i = 0; i < kLoads; ++i) load(i, kLoads + i);
      left_ -= 32 * kLoads, from_ += 32 * kLoads;
    }
    ptx::sync_warp();
    first_word_ = run_.count ? further_code_word(run_, 0, bin, true) : 0;
  }

  DEVICE Run run(u32) const { return run_; }
  DEVICE u32 code_word(Run, u32, u32) const { return first_word_; }

  DEVICE u32 further_code_word(Run run, u32 at, u32, bool) const {
    const u32 word = reinterpret_cast<const u32*>(codes() + run.first)[at / 2];
    return at + 1 < run.count ? word : word & 0xffff;
  }

  DEVICE u32 column(u32 handle) const { return ShareReader(row_).column(handle); }
  DEVICE u32 key(u32 handle) const { return row_.key(p_, column(handle)); }

 private:
  static constexpr u32 kLoads = 4;  // vectors that a thread has in flight

  DEVICE u16* codes() const { return reinterpret_cast<u16*>(room() + kWideBins); }

  DEVICE void load(u32 slot, u32 step) {
    if (i32(32 * step) < left_) bins_[slot] = ptx::load_vector_once(from_ + 32 * step);
  }

  const Params& p_;
  const Row& row_;
  Run run_;
  u32 length_;       // of a full run
  u32 place_;        // of the first vector that this thread loads
  i32 left_;         // the warp's vectors, from the next that this thread loads on
  const Vec* from_;  // that one
  Vec bins_[kLoads];
  u32 first_word_;
};
