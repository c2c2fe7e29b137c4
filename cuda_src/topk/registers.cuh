// A short row, as keys in registers. It is a `Held`: see radix_select.cuh.
#pragma once

#include "topk/compact.cuh"
#include "topk/estimate.cuh"

// The share's vectors are dealt to the threads in turn, up to kCount to each, starting with the
// last eight. So a window's partial vectors are both in the first deal, and the others stay aligned
// to cache lines. A handle is a place in the share.
template <u32 kCount>
class Registers {
 public:
  using Handle = u16;
  static constexpr bool kGuesses = Probe::kUseful;
  static constexpr u32 kKeysPerVector = kPerVector, kCodeWords = divide_up(kCount, kPerCodeWord);
  static constexpr bool kHasMoreCodes = false;

  DEVICE Registers(const Params& p, const Row& row) : p_(p), row_(row) {
    const Codec codec(p.largest);
    const u32 thread = ptx::thread(), turned = lesser(size(), kTurned);
    left_ = size() - thread;
    first_place_ = thread - turned + (thread < turned ? size() : 0);
    const Probe probe(p, row);
    const auto is_whole = [&](u32 i) {
      return (i > 0 && !kExtended) || row.is_whole(row.first + place(i));
    };
    const Vec* share = row.base + row.first;
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      if (holds(i) && is_whole(i)) keys_[i] = ptx::load_vector(share + place(i));
    }
    if (holds(0) && !is_whole(0)) keys_[0] = row.canonical_vector(p, row.first + place(0));
    probe.share(row, codec);
    each([&](u32 i) {
      if (is_whole(i)) {
        keys_[i] = codec.canonical(keys_[i]);
      } else if (i > 0) {
        keys_[i] = row.canonical_vector(p, row.first + place(i));
      }
      keys_[i] = each_word(keys_[i], Codec::to_keys);
    });
    prepare_slots(p, row.group.row);
    ptx::sync_block();
    guess_ = probe.guess();
  }

  template <class F>
  DEVICE void each_vector(F f) const {
    each([&](u32 i) { f(keys_[i].word); });
  }

  // Codes are an eighth of the keys or less, so they, and not the keys, are put in column order.
  DEVICE Run run(u32 key) const {
    each([&](u32 i) { codes()[place(i)] = compare(keys_[i], key); });
    u32 length = kPerCodeWord;
#pragma unroll
    for (u32 i = 1; i < kCodeWords; ++i) {
      length += size() > i * kPerCodeWord * ptx::threads() ? kPerCodeWord : 0;
    }
    const u32 first = lesser(ptx::thread() * length, size());
    ptx::sync_block();
    return {first, lesser(length, size() - first)};
  }

  DEVICE u32 code_word(Run run, u32 at, u32) const {
    const u32 word = *reinterpret_cast<const u32*>(codes() + run.first + at),
              count = run.count - at;
    return count >= kPerCodeWord ? word : word & ((1u << 2 * kPerVector * count) - 1);
  }

  // Replaces each key by f(key, handle).
  template <class F>
  DEVICE void rewrite(F f) {
    each([&](u32 i) {
      Vec made = {};
#pragma unroll
      for (u32 j = 0; j < kPerVector; ++j) {
        const u32 shift = j % kPerWord * kKeyBits, key = keys_[i].word[j / kPerWord] >> shift;
        made.word[j / kPerWord] |= f(key & kAbsent, kPerVector * place(i) + j) << shift;
      }
      keys_[i] = made;
    });
  }

  DEVICE u32 size() const { return row_.last - row_.first; }
  DEVICE u32 guess() const { return guess_; }
  DEVICE u32 column(u32 handle) const { return row_.origin + row_.first * kPerVector + handle; }

  // Registers cannot be indexed, and the row is still in cache.
  DEVICE u32 key(u32 handle) const { return row_.key(p_, column(handle)); }

 private:
  static constexpr u32 kTurned = 8;
  using Code = Unsigned<4 / kPerCodeWord>;

  DEVICE Code* codes() const { return shared_at<Code>(p_.plan.candidates_at); }
  DEVICE bool holds(u32 i) const { return i32(i * ptx::threads()) < left_; }
  DEVICE u32 place(u32 i) const {
    return i == 0 ? first_place_ : i * ptx::threads() + ptx::thread() - kTurned;
  }

  template <class F>
  DEVICE void each(F f) const {
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) {
      if (!holds(i)) break;
      f(i);
    }
  }

  const Params& p_;
  const Row& row_;
  Vec keys_[kCount] = {};
  i32 left_;  // vectors of the share, from this thread's first deal on
  u32 first_place_, guess_;
};
