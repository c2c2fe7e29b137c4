// Settles ties by the elements' ids, for rows whose positions do not give that order.
//
// The radix select goes on into the id's bytes, which are its digits, from the highest down.
#pragma once

#include "topk/radix_select.cuh"

template <class T>
DEVICE T first_digits(T x, u32 digits) {
  return digits >= sizeof(T) ? x : x & ~(~T(0) >> 8 * digits);
}

// Ends a round that has counted a digit. The result's key has that digit in its second byte.
DEVICE Cut end_digit(const Params& p, u32 wanted) {
  const BlockGroup unused = {};
  Cluster cluster(p, unused);
  return end_round({0, wanted, 0, Cut::searching}, 8, false, {0, kAbsent}, cluster);
}

// Gives a cut that selects the `need` best of some keys in registers, from a cut that may have more
// ties than it takes. id_key(handle) has an element's id in its highest `id_bytes`.
//
// If ties have to be parted, the keys are overwritten: a sure winner's with 0, and a tie's with 1.
template <class Held, class IdKey>
DEVICE Cut settle_ties(const Params& p, Held& held, Cut cut, u32 need, u32 id_bytes, IdKey id_key,
                       Block& block) {
  u32 reaching = 0;
  held.rewrite([&](u32 key, u32) { return reaching += key <= cut.key, key; });
  if (block.total(reaching) <= need) return cut;
  u64 known = 0;
#pragma unroll 1
  for (u32 digits = 0;; ++digits) {
    const bool last = digits && (cut.state == Cut::found || digits == id_bytes);
    const u32 tied = digits ? 1 : cut.key;
    held.rewrite([&](u32 key, u32 handle) {
      if (key != tied) return key < tied ? 0 : kAbsent;
      const u64 id = id_key(handle), start = first_digits(id, digits);
      if (start != known) return start < known ? 0 : kAbsent;
      if (!last) ptx::shared_add(header().bins + (id >> (56 - 8 * digits)) % kBins, 1);
      return 1u;
    });
    if (last) return {1, cut.ties};
    cut = end_digit(p, cut.ties);
    known |= u64(cut.key >> 8) << (56 - 8 * digits);
  }
}
