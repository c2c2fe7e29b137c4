// Bins are finest near zero. So a long row is binned by each score less a centre: the best of 32
// evenly spaced scores, which is as a rule close to the k-th. Scores that drift or share an offset
// then leave as few finalists as any. Subtraction never reorders scores, so results stay exact.
#pragma once

#include "topk/row.cuh"

// Every block of a team reads the same sample, and so finds the same centre without asking.
class Centre {
 public:
  // Starts the first warp's loads. They come before the row's, so as not to queue behind those.
  DEVICE Centre(const Params& p, const Row& row)
      : codec_(p.largest), active_(kUseful && row.length >= kLeastColumnsAWinner * row.k) {
    if (!samples()) return;
    const u32 place = ptx::multiply_high((2 * lane() + 1) << 26, row.length);
    sample_ = ptx::load(row.data + (row.origin + row.lead + place));
  }

  // A barrier must come between this and `receive`. Below 2^100, a centre cannot make a finite
  // score infinite.
  DEVICE void share() const {
    if (!samples()) return;
    const u32 best = Codec::canonical_bits(ptx::warp_min(codec_.keys(sample_)));
    const bool usable = best != 0 && best << 1 < (127u + 100) << 24;
    if (lane() == 0) header().minus_centre = ptx::as_float(usable ? best ^ kSign : 0);
  }

  DEVICE void receive() {
    if (active_) minus_centre_ = header().minus_centre;
  }

  // The drafts to bin, for a word of the row.
  DEVICE u32 draft(u32 word) const {
    return kUseful ? codec_.draft_plus(word, minus_centre_) : codec_.draft(word);
  }

 private:
  // A bin has few 16-bit keys wherever it lies, and an extended kernel also bins keys.
  static constexpr bool kUseful = kKeyBits == 32 && !kExtended;
  static constexpr u32 kLeastColumnsAWinner = 8;  // with fewer, the k-th is far from the best

  DEVICE bool samples() const { return active_ && warp() == 0; }

  const Codec codec_;
  const bool active_;
  u32 sample_ = 0;
  float minus_centre_ = 0;
};
