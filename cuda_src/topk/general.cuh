// What the kernels of the general path share: elements of any real dtype, which may carry their own
// indices, and any number of winners.
//
// An element ranks by its key, then by its id, then by its position in the row.
#pragma once

#include "topk/slots.cuh"
#include "topk/sort.cuh"
#include "topk/ties.cuh"

using Element = Unsigned<ELEMENT_BYTES>;
using Key = Unsigned<ELEMENT_BYTES == 8 ? 8 : 4>;  // in its highest bytes
constexpr bool kListed = LISTED;                   // there are ids

struct GeneralParams : Params {
  Strided<1> scratch;  // [rows], Scratch
  u64 infinity;        // its bits; 0 if the elements are integers
  u64 flip;            // the bits to invert for a key
  u64 nan_key;
  i64 absent_id;  // an element with this id is no element
  u32 splits;     // blocks to a row
  u32 stage;      // which of the kernel's launches this is
  u32 most;       // winners that a row can have
  u32 by_rank;

  // Only general_filter.cu writes to the arrays below, and the other kernels read what passed.
  u32 sample_shift;          // a row's sample has 2^sample_shift elements
  u32 parts;                 // blocks to a row
  u32 capacity;              // for a row's elements that pass
  Strided<1> filtered;       // [rows], Filtered
  Strided<1> marks, counts;  // a bit for each element, and a sum for each part
  Strided<1> passed, passed_columns, passed_ids;
};

struct Filtered {
  u64 threshold;      // a key
  u32 last_tie;       // a position
  u32 count, absent;  // that passed, if they had room; and those of them that are no elements
};

// Whether a row keeps the output that it has. A list does if it overflowed or fell short.
DEVICE bool is_passed_over(const GeneralParams& p, u32 row) {
  if (p.skips_empty && p.window(row).length() == 0) return true;
  if (!kListed || !p.counters) return false;
  const Counters* noted = p.counters.at<Counters>(row);
  const u32 passed = ptx::load(&noted->passed);
  return passed > p.columns || passed < lesser(p.k, ptx::load(&noted->length));
}

class Elements {
 public:
  // If `narrowed`, they are those that passed the filter, where those are enough.
  DEVICE Elements(const GeneralParams& p, u32 row, bool narrowed = true)
      : p_(p), row_(row), data_(p.input_row<Element>(row)), ids_(p.ids.at<u8>(row)) {
    if (kExtended) columns_ = p.window(row);
    if (kExtended || !narrowed || !p.filtered) return;
    const Filtered* filtered = p.filtered.at<Filtered>(row);
    const u32 count = ptx::load(&filtered->count);
    if (count - ptx::load(&filtered->absent) < p.k) return;
    passed_ = count, data_ = p.passed.at<Element>(row), ids_ = p.passed_ids.at<u8>(row);
  }

  // The row's window: of columns, or of blocks.
  DEVICE Window positions() const {
    if (!kExtended) return passed_ ? Window{0, passed_} : p_.window(row_);
    if (!p_.block_shift) return columns_;
    return {0, (columns_.length() + (1 << p_.block_shift) - 1) >> p_.block_shift};
  }

  // A block's are those of its first best column.
  template <class Position>
  DEVICE Element bits(Position position) const {
    if (!kExtended || !p_.block_shift) return ptx::load(data_ + position);
    const u32 from = columns_.from + (position << p_.block_shift);
    Element best = ptx::load(data_ + from);
#pragma unroll 1
    for (u32 at = from + 1; at < lesser(from + (1 << p_.block_shift), columns_.to); ++at) {
      const Element next = ptx::load(data_ + at);
      if (key(next, false) < key(best, false)) best = next;
    }
    return best;
  }

  DEVICE bool is_kept(u32 position) const {
    return kExtended && (position - positions().from < p_.keep_first ||
                         positions().to - position <= p_.keep_last);
  }

  DEVICE i64 id(u32 position) const {
    if (kListed) return load_integer(ids_ + u64(position) * p_.ids.item_size, p_.ids.is_wide());
    return passed_ ? ptx::load(p_.passed_columns.at<u32>(row_) + position) : position;
  }

  DEVICE bool is_nan(Element bits) const {
    return p_.infinity && Element(bits & ~kSignBit) > Element(p_.infinity);
  }

  // The lower, the better.
  DEVICE Key key(Element bits, bool kept) const {
    Element key = bits;
    if (p_.infinity) key = bits & kSignBit ? 0 - bits : bits | kSignBit;
    key = is_nan(bits) ? p_.nan_key : kept ? kKeptKey : key ^ p_.flip;
    return Key(key) << 8 * (sizeof(Key) - sizeof(Element));
  }

  DEVICE Key key_at(u32 position) const { return key(bits(position), is_kept(position)); }

  // In the ids' order, and in its highest bytes.
  DEVICE u64 id_key(i64 id) const { return (u64(id) << (p_.ids.is_wide() ? 0 : 32)) ^ 1ull << 63; }

  // What the output is ordered by before the id.
  DEVICE Key order_key(u32 position) const { return p_.by_rank ? key_at(position) : 0; }

  DEVICE Slots<Element> slots() const { return {p_, row_}; }

  struct Whole {
    Key bits;
    i64 id;
  };

  DEVICE Whole whole(u32 position) const { return {bits(position), id(position)}; }

  DEVICE void put(u32 slot, Whole element) const {
    slots().put_column(slot, element.id);
    if (p_.values) slots().put_value(slot, element.bits);
  }

  DEVICE void output(u32 slot, u32 position) const { put(slot, whole(position)); }

  // The whole block writes the elements at these positions to the first slots.
  template <class Position>
  DEVICE void output_all(const Position* positions, u32 count) const {
    each_loaded<4>(
        ptx::thread(), count, ptx::threads(), [&](u32 i) { return whole(positions[i]); },
        [&](u32 slot, Whole element) { put(slot, element); });
  }

  // Puts up to kMaxK ascending positions in the output's order, by stable sorts from the least
  // significant word to the most.
  template <class Position>
  DEVICE void sort(Position* positions, u32 count, Block& block) const {
    const u32 first = !kListed ? 2 : !p_.ids.is_wide(), stop = p_.by_rank ? 2 + sizeof(Key) / 4 : 2;
    u64* items = sort_items(p_);
    if (count <= kFew) return sort_few(positions, count);
#pragma unroll 1
    for (u32 word = first; word < stop; ++word) {
      u32 most = 0, descents = 0;
      const auto load = [&](u32 i) {
        return word < 2 ? id_key(id(positions[i])) : u64(key_at(positions[i]));
      };
      each_loaded<4>(ptx::thread(), count, ptx::threads(), load, [&](u32 i, u64 both) {
        const u32 part = both >> 32 * (word % 2);
        most = greater(most, part), items[i] = make_item(part, i);
      });
      most = ~block.min_threads(~most);
#pragma unroll 1
      for (u32 i = ptx::thread() + 1; i < count; i += ptx::threads())
        descents += items[i] < items[i - 1];
      if (block.total(descents) == 0) continue;
      Sorter(p_, count).sort(most, block, [&](u32 i) { return items[i]; });
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads())
        items[i] = positions[column_of(items[i])];
      ptx::sync_block();
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) positions[i] = items[i];
      ptx::sync_block();
    }
  }

 private:
  static constexpr Element kSignBit = Element(1) << (8 * sizeof(Element) - 1);
  static constexpr u32 kFew = 32;

  // Each of the first threads counts the elements before its own.
  template <class Position>
  DEVICE void sort_few(Position* positions, u32 count) const {
    const u32 thread = ptx::thread(), position = thread < count ? positions[thread] : 0;
    u64* keys = sort_items(p_);
    i64* ids = shared_at<i64>(p_.plan.counters_at);
    if (thread < count) keys[thread] = order_key(position), ids[thread] = id(position);
    ptx::sync_block();
    if (thread < count) {
      u32 rank = 0;
#pragma unroll 1
      for (u32 i = 0; i < count; ++i) {
        rank += keys[i] != keys[thread] ? keys[i] < keys[thread]
                : ids[i] != ids[thread] ? ids[i] < ids[thread]
                                        : i < thread;
      }
      positions[rank] = position;
    }
    ptx::sync_block();
  }

  const GeneralParams& p_;
  const u32 row_;
  const Element* data_;
  const u8* ids_;
  u32 passed_ = 0;
  Window columns_ = {};  // in an extended kernel
};

// How far a row's radix select has come: the digits that its k-th element is known to start with.
struct Progress {
  u64 key, id;
  u32 digits;
  u32 ties;                         // how many of the elements that start so are winners
  u32 earlier_ahead, earlier_ties;  // the elements before and with that start, in earlier blocks
};

// A row's scratch memory, whose size deepselect_cupy/_topk/general.py knows: this, a Share for each
// of its blocks if they are several, and two arrays of entries if its winners are sorted there.
struct Scratch {
  struct alignas(16) Share {
    Progress progress;
    u32 done, nans;
    u32 bins[2][kBins];  // used in turn
  };
  struct alignas(2 * sizeof(Key)) Entry {
    Key key;
    u32 position;
  };

  alignas(16) u32 winners;

  static DEVICE Scratch& of(const GeneralParams& p, u32 row) { return *p.scratch.at<Scratch>(row); }
  DEVICE Share* shares() { return reinterpret_cast<Share*>(this + 1); }

  DEVICE Entry* entries(const GeneralParams& p, u32 turn) {
    Share* end = shares() + (p.splits > 1 ? p.splits : 0);
    return reinterpret_cast<Entry*>(end) + u64(turn % 2) * p.most;
  }

  // general_rows.cu leaves the winners' positions in the second array.
  DEVICE u32* positions(const GeneralParams& p) { return reinterpret_cast<u32*>(entries(p, 1)); }
};
static_assert(sizeof(Scratch::Share) == 2096);
