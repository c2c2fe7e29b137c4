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
constexpr u32 kNanKey = kNanLast ? kAbsent - 1 : kNanFirstKey;
constexpr u32 kKeptKey = 1;  // no float's: it is ahead of both infinities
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

DEVICE u32 key_in(const Vec& keys, u32 i) {
  return keys.word[i / kPerWord] >> i % kPerWord * kKeyBits & kAbsent;
}

// An item is a key above a column.
DEVICE u64 make_item(u32 key, u32 column) { return u64(key) << 32 | column; }
DEVICE u32 key_of(u64 item) { return item >> 32; }
DEVICE u32 column_of(u64 item) { return u32(item); }

template <class F>
DEVICE Vec each_word(const Vec& v, F f) {
  return {{f(v.word[0]), f(v.word[1]), f(v.word[2]), f(v.word[3])}};
}

class Codec {
 public:
  // Canonical NaN is above +inf. To rank it last, order the negated values from the least.
  DEVICE explicit Codec(bool largest) : sign_(largest == kNanLast ? kSign : 0) {}

  DEVICE u32 keys(u32 word) const { return to_keys(canonical(word)); }

  DEVICE Vec keys(const Vec& v) const {
    return each_word(v, [&](u32 word) { return keys(word); });
  }

  DEVICE u32 key_at(const Bits* address) const { return keys(ptx::load(address)) & kAbsent; }

  // A canonical score has its sign set by the direction, and one form each for zero and NaN. That
  // is enough for `Filter` to test it, and `to_keys` does the rest. kAbsent stays as it is in both
  // forms.
  DEVICE u32 canonical(u32 word) const {
    return ptx::canonical<kDtype>(word, (kOne | sign_) * kEach);
  }

  DEVICE Vec canonical(const Vec& v) const {
    return each_word(v, [&](u32 word) { return canonical(word); });
  }

  // A float32's canonical score times a positive number, plus another, rounded once.
  DEVICE u32 scaled_canonical(u32 word, float scale, float x) const {
    const float unit = ptx::as_float(ptx::as_bits(scale) | sign_);
    return ptx::as_bits(ptx::fused(ptx::as_float(word), unit, x));
  }

  static DEVICE u32 to_keys(u32 scores) {
    return kNanLast ? add_keys(by_sign(scores), kNanBits * kEach) : descending(scores);
  }

  // A key's canonical score: the bits of its value, but for the sign where the order negates it.
  static DEVICE u32 canonical_bits(u32 key) {
    return descending(kNanLast ? ~(key + 1) : key) & kAbsent;
  }

  // Whether elements with different bits share the key, as zeros and NaNs do.
  static DEVICE bool is_ambiguous(u32 key) { return key == kNanKey || canonical_bits(key) == 0; }

  // The bits of the element that has this key. The key must not be ambiguous.
  DEVICE u32 bits(u32 key) const { return canonical_bits(key) ^ sign_; }

  // The number that a key stands for, where the largest are the best.
  static DEVICE float value(u32 key) { return ptx::widen<kDtype>(canonical_bits(key)); }

 private:
  // Maps floats to signed integers in the same order.
  static DEVICE u32 by_sign(u32 word) {
    const u32 negative = kPerWord == 2 ? ptx::spread_half_signs(word) : u32(i32(word) >> 31);
    return word ^ (negative & kNanBits * kEach);
  }

  // Maps floats, largest first, to ascending integers. It is its own inverse.
  static DEVICE u32 descending(u32 word) { return by_sign(word) ^ kNanBits * kEach; }

  u32 sign_;
};

// Tests canonical scores, none of them kAbsent, for a key below a bound. The canonical scores that
// pass are one range of integers, which may wrap: all floats of one sign and the smaller ones of
// the other, or the larger ones of one sign.
class Filter {
 public:
  DEVICE explicit Filter(u32 bound) {
    const bool one_sign = bound < kSign;
    const u32 rebase = kNanLast ? (one_sign ? bound + 1 : kSign) : (one_sign ? bound + kSign : 0);
    rebase_ = rebase * kEach;
    all_ = kNanLast && bound == kAbsent;
    width_ = (kNanLast && !one_sign && !all_ ? bound + 1 : bound) * kEach;
  }

  // A vector passes unless its mark is `failure`.
  DEVICE u32 mark(const Vec& scores) const {
    u32 least = all_ ? 0 : width_;
    for_each(scores.word, [&](u32 word) { least = min_keys(add_keys(word, rebase_), least); });
    return least;
  }

  DEVICE u32 failure() const { return width_; }

 private:
  u32 width_, rebase_;
  bool all_;
};
