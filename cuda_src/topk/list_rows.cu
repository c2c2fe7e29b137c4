// The top k of the lists that a scorer made: short rows of float32 scores in no order, with their
// columns as int32 ids. They hold what passed a threshold (see common/threshold.cuh), or candidate
// blocks.
#include "topk/compact.cuh"
#include "topk/registers.cuh"
#include "topk/ties.cuh"
#include "topk/winners.cuh"

struct ListParams : Params {
  u32 complete;  // a list has all that competes, and gaps, whose ids are negative
};

using List = Registers<kVectors>;

// Takes the gaps out of a complete list, and any NaN that is skipped. Returns how many are left.
DEVICE u32 close_gaps(const Params& p, const Row& row, List& held, const u32* columns,
                      Block& block) {
  const bool skips = p.on_nan == OnNan::skip;
  u32 count = 0;
  held.rewrite([&](u32 key, u32 handle) {
    const i32* id = reinterpret_cast<const i32*>(columns) + handle;
    const bool present =
        ptx::load_if(handle < row.length, id, -1) >= 0 && !(skips && key == kNanKey);
    count += present;
    return present ? key : kAbsent;
  });
  return block.total(count);
}

DEVICE void select_list(const ListParams& p, u32 number) {
  const Row row(p, {number, 0}, p.windowed ? p.window(number) : Window{0, p.columns});
  if (row.length == 0 && p.skips_empty) return;
  Counters* counters = p.counters.at<Counters>(number);
  const Vec noted = ptx::load_vector(reinterpret_cast<Vec*>(counters));
  const u32 passed = noted.word[0], end = noted.word[2];
  if (passed > p.columns) return;  // a list that overflowed has slots that nothing wrote
  const Codec codec(p.largest);
  List held(p, row);
  const Slots<u32> slots(p, number);
  Block block;
  const u32* columns = p.ids.at<u32>(number);
  const u32 length = p.complete ? close_gaps(p, row, held, columns, block) : noted.word[1];
  const u32 need = lesser(p.k, length);
  if (passed < need) return;
  if (need == 0) {
    if (ptx::thread() == 0) ptx::store(&counters->redo_end, 0u);
    return slots.fill_from(0);
  }

  Cluster cluster(p, row.group);
  Cut cut = radix_select(held, {need, kAbsent, held.guess(), 0, finds_nan(p), false}, cluster);
  const u32 worst = cut.key;
  // A NaN that ranks last passed the threshold ahead of numbers that did not.
  if (kNanLast && worst == kNanKey && (passed < length || p.on_nan == OnNan::skip)) return;
  if (ptx::thread() == 0) ptx::store(&counters->redo_end, 0u);
  if (finds_nan(p) && worst == kNanFirstKey) return slots.report_nan();
  const auto column_key = [&](u32 handle) { return u64(ptx::load(columns + handle)) << 32; };
  cut = settle_ties(p, held, cut, need, sizeof(u32), column_key, block);

  // An item has a key and a column, in the order of their weight. Below the column is the score's
  // sign, which the key of a zero does not tell.
  u16* winners = shared_at<u16>(p.plan.winners_at);
  compact(held, cut, winners, block);
  const auto fetch = [&](u32 i) {
    const u32 bits = ptx::load(row.data + winners[i]);
    const u32 key = codec.keys(bits), column = ptx::load(columns + winners[i]) << 1 | bits >> 31;
    return kSorted ? make_item(key, column) : make_item(column, key);
  };
  Sorter(p, need).sort</* kInOrder */ !kSorted>(kSorted ? worst : 2 * end - 1, block, fetch);
#pragma unroll 1
  for (u32 slot = ptx::thread(); slot < need; slot += ptx::threads()) {
    const u64 item = kSorted ? sort_items(p)[slot] : swap_halves(sort_items(p)[slot]);
    const u32 column = column_of(item) >> 1;
    const u32 bits = (codec.canonical_bits(key_of(item)) & ~kSign) | column_of(item) << 31;
    slots.put_column(slot, column);
    if (p.values) slots.put_value(slot, bits);
  }
  slots.fill_from(need);
}

// There may be fewer blocks than lists, because an idle launch must still start each of its blocks.
KERNEL(list_rows, ListParams) {
  if (is_idle(p.needed)) return;
  start_block();
#pragma unroll 1
  for (u32 number = ptx::block();;) {
    select_list(p, number);
    if ((number += ptx::blocks()) >= p.rows) break;
    ptx::sync_block();
    clear_bins();
  }
}
