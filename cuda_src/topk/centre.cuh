// Bins are finest near zero. So a long row is binned by each score less a centre: the best of 32
// evenly spaced scores, which is as a rule close to the k-th. Scores that drift or share an offset
// then leave as few finalists as any. If the centre is very large or small, the differences are
// also scaled into float16's range. Neither step reorders scores, so results stay exact.
#pragma once

#include "topk/row.cuh"

// Every block of a group reads the same sample, and so finds the same centre without asking.
class Centre {
 public:
  // Starts the first warp's loads. They come before the row's, so as not to queue behind those.
  DEVICE Centre(const Params& p, const Row& row)
      : codec_(p.largest), active_(is_active(row)), centres_(!COUNTED || is_long(row)) {
    if (!samples()) return;
    const u32 place = ptx::multiply_high((2 * lane() + 1) << 26, row.length);
    sample_ = ptx::load(row.data + (row.origin + row.lead + place));
  }

  // A barrier must come between this and `receive`.
  DEVICE void share() const {
    if (!samples()) return;
    const u32 best = Codec::canonical_bits(ptx::warp_min(codec_.keys(sample_)));
    const u32 exponent = best << 1 >> 24;
    const bool usable = best != 0 && exponent != 255, scales = usable && exponent - (127 - 8) > 20;
    const float scale = ptx::as_float((scales ? 254 - lesser(exponent, 253u) : 127) << 23);
    if (lane() > 0) return;
    header().scale = scale;
    header().minus_centre = usable && centres_ ? ptx::fused(ptx::as_float(best), -scale, 0) : 0;
  }

  DEVICE void receive() {
    if (active_) scale_ = header().scale, minus_centre_ = header().minus_centre;
  }

  // Whether a finite score of a row that was binned may lie in the bin of an infinity.
  static DEVICE bool may_overflow(const Row& row) { return is_active(row) && header().scale > 1; }

  // The canonical scores to bin, for a word of the row.
  DEVICE u32 canonical(u32 word) const {
    return kUseful ? codec_.scaled_canonical(word, scale_, minus_centre_) : codec_.canonical(word);
  }

 private:
  // A bin has few 16-bit keys wherever it lies, and an extended kernel also bins keys.
  static constexpr bool kUseful = kKeyBits == 32 && !kExtended;
  static constexpr u32 kLeastColumnsAWinner = 8;  // with fewer, the k-th is far from the best

  static DEVICE bool is_long(const Row& row) { return row.length >= kLeastColumnsAWinner * row.k; }

  // A counted row is binned again only if it is unusual, and so it may need a scale at any length.
  static DEVICE bool is_active(const Row& row) { return kUseful && (COUNTED || is_long(row)); }

  DEVICE bool samples() const { return active_ && warp() == 0; }

  const Codec codec_;
  const bool active_, centres_;
  u32 sample_ = 0;
  float scale_ = 1, minus_centre_ = 0;
};
