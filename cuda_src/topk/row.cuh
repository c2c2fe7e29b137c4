// A row's window as aligned vectors, and this block's share of them.
//
// The first and last vector may reach outside the window, and so outside the array. Those two are
// read element by element; only whole vectors are ever loaded as vectors.
//
// In an extended kernel, a row's elements may be blocks of columns, and some may be kept. A vector
// with any such element does not count as whole either.
#pragma once

#include "topk/cluster.cuh"
#include "topk/compact.cuh"
#include "topk/pooling.cuh"
#include "topk/slots.cuh"

constexpr u32 kVectors = VECTORS;  // that a thread holds at once
constexpr bool kBlocks = BLOCKS;   // a row's elements are blocks of columns

struct alignas(16) Row {
  const Vec* base;              // vector 0
  u32 whole_first, whole_last;  // the whole vectors in this block's share
  u32 first, last;              // that share is [first, last)
  u32 k;                        // the epilogue may lower it
  u32 vectors;                  // vectors that the window touches
  u32 length;                   // elements in the window
  u32 lead;                     // elements of vector 0 that lie before the window
  u32 origin;                   // the index at which vector 0 starts, modulo 2^32
  u32 columns;                  // in the window
  const Bits* data;             // where the element of index 0 starts
  BlockGroup group;

  DEVICE Row(const Params& p, BlockGroup group, Window window) : k(p.k), group(group) {
    data = p.input_row<Bits>(group.row) - (window.from & p.rebase_mask);
    length = columns = window.length();
    lead = !kPlain && length
               ? reinterpret_cast<u64>(data + window.from) % sizeof(Vec) / sizeof(Bits)
               : 0;
    origin = window.from - lead;
    base = reinterpret_cast<const Vec*>(data + window.from - lead);
    if (kBlocks) {
      data += window.from, lead = origin = 0;
      length = (columns + (1 << p.block_shift) - 1) >> p.block_shift;
    }
    vectors = divide_up(lead + length, kPerVector);
    const u32 share = group.share(vectors);
    first = lesser(group.rank * share, vectors);
    last = lesser(first + share, vectors);
    const u32 head = kExtended ? p.keep_first : 0, tail = kExtended ? p.keep_last : 0;
    const u32 stop = kBlocks ? 0 : (lead + length - lesser(tail, length)) / kPerVector;
    whole_first = greater(first, divide_up(lead + head, kPerVector));
    whole_last = greater(whole_first, lesser(last, stop));
  }

  // How many winners there are.
  DEVICE u32 need() const { return lesser(k, length); }

  DEVICE bool is_whole(u32 vector) const {
    return !kBlocks && vector - whole_first < whole_last - whole_first;
  }

  // One warp asks L2 for the start of the share.
  DEVICE void prefetch(u32 count) const {
    constexpr u32 kRun = 1024;
    const u32 stop = lesser(whole_first + count, whole_last);
#pragma unroll 1
    for (u32 from = whole_first + lane() * kRun; from < stop; from += 32 * kRun) {
      ptx::prefetch(base + from, lesser(kRun, stop - from));
    }
  }

  // The key of the element with this index, read from memory.
  DEVICE u32 key(const Params& p, u32 index) const {
    const u32 unkept = unkept_key(p, index);
    return is_kept(p, index - origin - lead) && unkept != kNanKey ? kKeptKey : unkept;
  }

  // The bits of the element with this index and key. A block's are those of its first best column.
  DEVICE u32 bits(const Params& p, u32 index, u32 key) const {
    const Codec codec(p.largest);
    if (kExtended && key == kKeptKey) key = unkept_key(p, index);
    const Bits* address = data + (kBlocks ? index << p.block_shift : index);
    if (!Codec::is_ambiguous(key)) return codec.bits(key);
    while (kBlocks && codec.key_at(address) != key) ++address;
    return ptx::load(address);
  }

  // The whole block calls f(place, key) for the share's blocks that are aligned, complete and not
  // kept. It returns their places, which count from the share's start.
  template <class F>
  DEVICE Run pool(const Params& p, F f) const {
    const u32 each = (1u << p.block_shift) / kPerVector, start = first * kPerVector;
    if (each == 0 || reinterpret_cast<u64>(data) % sizeof(Vec)) return {0, 0};
    const u32 complete = lesser(columns >> p.block_shift, length - lesser(p.keep_last, length));
    const u32 from = greater(start, p.keep_first), to = lesser(last * kPerVector, complete);
    if (from >= to) return {0, 0};
    pool_blocks(reinterpret_cast<const Vec*>(data) + from * each, each, to - from, Codec(p.largest),
                [&](u32 i, u32 key) { f(from - start + i, key); });
    return {from - start, to - from};
  }

  // The canonical scores of any vector, whole or not. What lies outside the window is kAbsent.
  DEVICE Vec canonical_vector(const Params& p, u32 vector) const {
    const Codec codec(p.largest);
    const Vec unkept = kBlocks ? canonical_blocks(data, columns, p.block_shift, vector, codec)
                               : canonical_columns(vector, codec);
    return kExtended && (p.keep_first | p.keep_last) ? with_kept(p, vector, unkept) : unkept;
  }

 private:
  // Whether keep_first or keep_last covers this place. The caller must except NaN.
  DEVICE bool is_kept(const Params& p, u32 place) const {
    return kExtended && (place < p.keep_first || length - place <= p.keep_last);
  }

  DEVICE Vec with_kept(const Params& p, u32 vector, Vec scores) const {
#pragma unroll
    for (u32 i = 0; i < kPerVector; ++i) {
      const u32 place = vector * kPerVector + i - lead, shift = i % kPerWord * kKeyBits;
      const u32 score = scores.word[i / kPerWord] >> shift & kAbsent;
      const bool kept =
          place < length && is_kept(p, place) && score != Codec::canonical_bits(kNanKey);
      scores.word[i / kPerWord] ^= (kept ? score ^ Codec::canonical_bits(kKeptKey) : 0) << shift;
    }
    return scores;
  }

  DEVICE u32 unkept_key(const Params& p, u32 index) const {
    const Codec codec(p.largest);
    if (!kBlocks) return codec.key_at(data + index);
    const u32 from = index << p.block_shift;
    return best_key_among(data + from, lesser(1u << p.block_shift, columns - from), codec);
  }

  DEVICE Vec canonical_columns(u32 vector, Codec codec) const {
    Vec raw = {}, outside = {};
#pragma unroll
    for (u32 i = 0; i < kPerVector; ++i) {
      const u32 place = vector * kPerVector + i, shift = i % kPerWord * kKeyBits;
      const bool inside = place - lead < length;
      raw.word[i / kPerWord] |= (inside ? u32(ptx::load(data + (origin + place))) : 0) << shift;
      outside.word[i / kPerWord] |= (inside ? 0 : kAbsent) << shift;
    }
    Vec made = codec.canonical(raw);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) made.word[i] |= outside.word[i];
    return made;
  }
};

// A barrier must come between this and the first radix select.
DEVICE void start_block() {
  Cluster::open();
  clear_bins();
  await_inputs();
}

// The row of a launch in which each cluster has one.
DEVICE Row cluster_row(const Params& p) {
  const BlockGroup group = BlockGroup::whole_cluster(p);
  return Row(p, group, p.windowed ? p.window(group.row) : Window{0, p.columns});
}
