// What the indexer's kernels share: where a key lies, and how heads are padded.
//   score[i, j] = scale[j] * sum over h of weights[i, h] * relu(dot(q[i, h], k[j]))
#pragma once

#include "score/scoring.cuh"

constexpr u32 kNoColumn = ~0u;

// A key as the tables name it.
struct Place {
  u32 column;
  u32 page;  // any number

  DEVICE bool exists(const ScoreParams& p) const { return page < p.pages; }
  DEVICE u32 key(const ScoreParams& p) const { return column - p.page_of(column) * p.page_keys; }
};

// Finds keys for one query, or without candidate blocks, for any of its sequence.
class Locator {
 public:
  // No key outside the window has a place, and nor has one that the mask forbids.
  DEVICE Locator(const ScoreParams& p, u32 sequence, u32 query, Window window)
      : p_(p), sequence_(sequence), query_(query), window_(window) {
    table_row_ = lesser(u64(p.table_rows.integer(sequence, sequence)), u64(p.tables));
  }

  // A slot is a column, unless there are candidate blocks.
  DEVICE Place operator()(u32 slot) const {
    const u32 column = p_.has_candidates() ? candidate(slot) : slot;
    if (!window_.holds(column) || !p_.allows(sequence_, column)) return {kNoColumn, p_.pages};
    if (!kPaged && !p_.table) return {column, sequence_};
    const i32* entry = p_.table.at<i32>(table_row_, p_.page_of(column));
    return {column, u32(ptx::load_if(table_row_ < p_.tables, entry, -1))};
  }

 private:
  DEVICE u32 candidate(u32 slot) const {
    if (!kPaged && p_.indexed) {
      return slot < p_.slots
                 ? lesser<u64>(p_.candidates.integer(0, sequence_, query_, slot), kNoColumn)
                 : kNoColumn;
    }
    const u32 shift = p_.candidate_shift;
    const i32* entry = p_.candidates.at<i32>(sequence_, query_, slot >> shift);
    const u32 block = ptx::load_if(slot < p_.slots, entry, -1);
    if (block > window_.length() >> shift) return kNoColumn;
    return window_.from + (block << shift) + (slot & ((1u << shift) - 1));
  }

  const ScoreParams& p_;
  u32 sequence_, query_;
  Window window_;
  u32 table_row_;
};

// The scores of candidate blocks are listed, slot by slot, unless they go to their own columns.
DEVICE void put_score(const ScoreParams& p, u32 sequence, u32 query, Window window, float* scores,
                      u32 slot, u32 column, float score) {
  if (!p.has_candidates() || !(p.listed || (!kPaged && p.indexed))) {
    if (window.holds(column)) ptx::store(scores + column, score);
  } else if (slot < p.slots) {
    ptx::store(scores + slot, score);
    if (kPaged || p.listed)
      ptx::store(p.listed.at<u32>(sequence, query) + slot,
                 window.holds(column) ? column : kNoColumn);
  }
}

DEVICE float weight_at(const ScoreParams& p, u32 sequence, u32 query, u32 head) {
  const u8* address = p.weights.at<u8>(sequence, query, head);
  if (p.weights.item_size != 2)
    return p.weights ? ptx::load(reinterpret_cast<const float*>(address)) : 1;
  const u32 bits = ptx::load(reinterpret_cast<const u16*>(address));
  return p.weight_type == Dtype::float16 ? ptx::widen<Dtype::float16>(bits)
                                         : ptx::widen<Dtype::bfloat16>(bits);
}

// The order in which Hopper's scorers add up a query's heads, which gives them all the same bits.
//
// The padded heads form one, two or four chains of consecutive heads. Each chain is summed from its
// first head on, and the chains are then added in pairs.
struct Chains {
  u32 count, heads;

  DEVICE constexpr explicit Chains(u32 padded)
      : count(lesser(divide_up(padded, 8), 4u)), heads(greater(padded / 4, lesser(padded, 8u))) {}
};

// Tensor cores want more heads than a query may have. The extra ones repeat its own, and share
// their weights in powers of two. Heads of zeros would turn an infinite key into NaN.
struct PaddedHead {
  u32 head;
  float share = 1;

  DEVICE PaddedHead(const ScoreParams& p, u32 number, u32 padded) : head(number) {
    if (p.heads == padded) return;
    const u32 halvings = ptx::highest_bit(padded / p.heads), whole = p.heads << halvings;
    head = number % p.heads;
    share = ptx::as_float((127 - halvings - (number % whole < padded - whole)) << 23);
  }

  // The head in a column of products, of which each of four lanes sums two in every eight. A lane
  // gets one chain. If the chains are fewer than the lanes, they repeat and share their weights.
  static DEVICE PaddedHead in_chains(const ScoreParams& p, u32 column) {
    const Chains chains(p.padded_heads);
    const u32 place = lesser(column / 8 * 2 + column % 2, chains.heads - 1);
    PaddedHead made(p, (column / 2 & (chains.count - 1)) * chains.heads + place, p.padded_heads);
    made.share *= chains.count / 4.f;
    return made;
  }
};
