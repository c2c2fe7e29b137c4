// Floats as unsigned keys of the same width: the lower the key, the better the rank.
//
// Equal values, both zeros included, get equal keys, and so do all NaNs. No element gets kAbsent,
// which stands for whatever lies outside a window. A 32-bit word holds one key or two.
#pragma once

#include "arch/sm90.cuh"

constexpr Dtype kDtype = Dtype::DTYPE;
constexpr bool kNanLast = NAN_LAST;  // NaN ranks behind every number, not ahead

using Bits = Unsigned<kDtype == Dtype::float32 ? 4 : 2>;

constexpr u32 kKeyBits = 8 * sizeof(Bits);
constexpr u32 kPerWord = 32 / kKeyBits;
constexpr u32 kPerVector = 4 * kPerWord;
constexpr u32 kEach = kPerWord == 2 ? 0x10001 : 1;  // times a key: that key in all of a word
constexpr u32 kAbsent = ~0u >> (32 - kKeyBits);
constexpr u32 kSign = 1u << (kKeyBits - 1);
constexpr u32 kNanBits = kSign - 1;
constexpr u32 kNanFirstKey = 0;
constexpr u32 kOne = kDtype == Dtype::bfloat16  ? 0x3f80
                     : kDtype == Dtype::float16 ? 0x3c00
                                                : 0x3f800000;

DEVICE u32 add_keys(u32 a, u32 b) { return kPerWord == 2 ? ptx::add_halves(a, b) : a + b; }
DEVICE u32 min_keys(u32 a, u32 b) { return kPerWord == 2 ? ptx::min_halves(a, b) : lesser(a, b); }
DEVICE u32 max_keys(u32 a, u32 b) { return kPerWord == 2 ? ptx::max_halves(a, b) : greater(a, b); }

DEVICE u32 best_key(u32 word) { return kPerWord == 2 ? lesser(word & kAbsent, word >> 16) : word; }

DEVICE u32 best_key(const Vec& v) {
  return best_key(min_keys(min_keys(min_keys(v.word[0], v.word[1]), v.word[2]), v.word[3]));
}

DEVICE Vec absent_vector() { return {{~0u, ~0u, ~0u, ~0u}}; }

template <class F>
DEVICE Vec each_word(const Vec& v, F f) {
  return {{f(v.word[0]), f(v.word[1]), f(v.word[2]), f(v.word[3])}};
}

class Codec {
 public:
  // Canonical NaN is above +inf. To rank it last, order the negated values and turn that around.
  DEVICE explicit Codec(bool largest) : sign_(largest == kNanLast ? kSign : 0) {}

  DEVICE u32 keys(u32 word) const { return finish(draft(word)); }

  DEVICE Vec keys(const Vec& v) const {
    return each_word(v, [&](u32 word) { return keys(word); });
  }

  // A draft is as little of the way to a key as lets `Filter` test it. `finish` goes the rest of
  // the way. kAbsent is its own draft.
  DEVICE u32 draft(u32 word) const {
    const u32 canonical = ptx::canonical<kDtype>(word, (kOne | sign_) * kEach);
    return kNanLast ? ~descending(canonical) - kEach : canonical;
  }

  DEVICE Vec draft(const Vec& v) const {
    return each_word(v, [&](u32 word) { return draft(word); });
  }

  static DEVICE u32 finish(u32 drafts) { return kNanLast ? drafts : descending(drafts); }

  // Those of the key's value, but for the sign where the order negates it.
  static DEVICE u32 canonical_bits(u32 key) {
    return descending(kNanLast ? ~(key + 1) : key) & kAbsent;
  }

  // The bits of the element at `address`, whose key is known. Only a zero or a NaN is read again.
  DEVICE u32 bits(u32 key, const Bits* address) const {
    const u32 canonical = canonical_bits(key);
    return canonical == 0 || canonical == kNanBits ? ptx::load(address) : canonical ^ sign_;
  }

  // The number that a key stands for, where the largest are the best.
  static DEVICE float value(u32 key) { return ptx::widen<kDtype>(canonical_bits(key)); }

 private:
  // Maps floats, largest first, to ascending integers. It is its own inverse.
  static DEVICE u32 descending(u32 word) {
    const u32 negative = kPerWord == 2 ? ptx::spread_half_signs(word) : u32(i32(word) >> 31);
    return word ^ (~negative & kNanBits * kEach);
  }

  u32 sign_;
};

// Tests drafts for a key below a bound. The drafts that pass are one range of integers: the floats
// from a positive threshold up to NaN, or all positive floats and the negative ones down to it.
class Filter {
 public:
  DEVICE explicit Filter(u32 bound)
      : width_(bound * kEach), rebase_(!kNanLast && bound < kSign ? (bound + kSign) * kEach : 0) {}

  DEVICE bool passes(const Vec& drafts) const {
    u32 least = width_;
    for_each(drafts.word, [&](u32 word) { least = min_keys(add_keys(word, rebase_), least); });
    return least != width_;
  }

 private:
  u32 width_, rebase_;
};
