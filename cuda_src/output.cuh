// The one output stage: order, offset, page table, values and fills.
#pragma once

#include "row.cuh"
#include "sort.cuh"

constexpr i64 kNanMark = 0x3f3f3f3f;

class Output {
 public:
  DEVICE Output(const Params& p, const Row& row) : p_(p), row_(row) {}

  // How many slots get an element.
  DEVICE u32 need() const { return lesser(p_.k, row_.length); }
  DEVICE bool finds_nan() const { return p_.on_nan != OnNan::rank; }
  DEVICE bool found_nan(const Cut& cut) const { return finds_nan() && cut.key == kNanFirstKey; }

  // Writes the `count` winners that `pick` listed, and the fill behind the row's last.
  template <class Held>
  DEVICE void write(const Held& held, const Cut& cut, u32 count, Block& block,
                    const Cluster& cluster) const {
    const u16* picked = shared_at<u16>(p_.picked_at);
    if constexpr (kSorted) {
      const auto fetch = [&](u32 i) {
        return make_item(held.key(picked[i]), held.column(picked[i]));
      };
      u64* items = sort_items(p_);
      if constexpr (kClustered) {
        cluster.gather(items, cut.first_slot, count, need(), fetch);
        if (Cluster::rank() != 0) return;
        Sorter(p_, need()).sort(cut.key, block, [&](u32 i) { return items[i]; });
      } else {
        Sorter(p_, count).sort(cut.key, block, fetch);
      }
      write_run(
          0, need(), [&](u32 i) { return column_of(items[i]); },
          [&](u32 i) { return key_of(items[i]); });
    } else {
      write_run(
          cut.first_slot, count, [&](u32 i) { return held.column(picked[i]); },
          [&](u32 i) { return held.key(picked[i]); });
    }
    fill_from(need());
  }

  DEVICE void fill_from(u32 first) const {
    if (Cluster::rank() != 0) return;
#pragma unroll 1
    for (u32 slot = first + ptx::thread(); slot < p_.k; slot += ptx::threads()) {
      put(slot, p_.index_fill, p_.value_fill);
    }
  }

  DEVICE void report_nan() const {
    if (Cluster::rank() == 0 && ptx::thread() == 0) {
      if (p_.on_nan == OnNan::abort)
        ptx::abort_for_nan(p_.first_row + Cluster::row() * p_.row_step);
      put(0, kNanMark, kNanBits);
    }
    fill_from(1);
  }

 private:
  template <class T>
  DEVICE T* slots(Array array) const {
    return p_.row<T>(array, Cluster::row());
  }

  DEVICE void put_index(u32 slot, i64 index) const {
    if (p_.is_wide(kIndices)) {
      ptx::store(slots<i64>(kIndices) + slot, index);
    } else {
      ptx::store(slots<i32>(kIndices) + slot, i32(index == i32(index) ? index : p_.index_fill));
    }
  }

  DEVICE void put(u32 slot, i64 index, u32 bits) const {
    put_index(slot, index);
    if (p_.has(kValues)) ptx::store(slots<Bits>(kValues) + slot, Bits(bits));
  }

  // A column after the row's offset and page table, or the fill if it has no such index.
  DEVICE i64 translate(u32 column) const {
    const i64 offset = header().offset, index = u64(offset) + column;
    if (index < offset) return p_.index_fill;
    if (!p_.has(kPages)) return index;
    const u64 table = header().table, page = u64(index) / u32(p_.page_size);
    if (index < 0 || table >= u64(p_.tables) || page >= u64(p_.table_width)) return p_.index_fill;
    const i64 frame = ptx::load(
        reinterpret_cast<const i32*>(p_.row<u8>(kPages, table) + i64(page) * p_.table_step));
    return index + (frame - i64(page)) * p_.page_size;
  }

  // The options are tested outside the loops, which are hot when k is a large share of the row.
  template <class Column, class Key>
  DEVICE void write_run(u32 first_slot, u32 count, Column column, Key key) const {
    const auto each = [&](auto f) {
#pragma unroll 1
      for (u32 i = ptx::thread(); i < count; i += ptx::threads()) f(i, first_slot + i);
    };
    if (p_.translated) {
      each([&](u32 i, u32 slot) { put_index(slot, translate(column(i))); });
    } else if (p_.is_wide(kIndices)) {
      each([&, to = slots<i64>(kIndices)](u32 i, u32 slot) {
        ptx::store(to + slot, i64(column(i)));
      });
    } else {
      each([&, to = slots<i32>(kIndices)](u32 i, u32 slot) {
        ptx::store(to + slot, i32(column(i)));
      });
    }
    if (!p_.has(kValues)) return;
    const Codec codec(p_.largest);
    each([&, to = slots<Bits>(kValues)](u32 i, u32 slot) {
      ptx::store(to + slot, Bits(codec.bits(key(i), row_.data + column(i))));
    });
  }

  const Params& p_;
  const Row& row_;
};
