// The selection of the general path: the rounds of radix_select.cuh, over a row that is read again
// for each.
//
// A block that has a row to itself does it all in one launch. Blocks that share a row get a launch
// for each round, and exchange their histograms through scratch memory in between.
#include "topk/general.cuh"

constexpr u32 kAtOnce = kListed || sizeof(Element) == 8 ? 4 : 8;  // elements that a thread holds

class Selection {
 public:
  DEVICE explicit Selection(const GeneralParams& p)
      : p_(p), row_(ptx::block() / p.splits), split_(ptx::block() % p.splits), elements_(p, row_) {
    const Window window = elements_.positions();
    const u32 each = divide_up(window.length(), 32 * p.splits) * 32;
    from_ = window.from + lesser(u64(split_) * each, u64(window.length()));
    to_ = from_ + lesser(each, window.to - from_);
    at_ = {0, 0, 0, p.k, 0, 0};
  }

  DEVICE void run() {
    bool resuming = p_.stage > 0;
    if (resuming && share(split_).done) return;
    if (resuming) at_ = share(split_).progress;
    bool compacts = true;
#pragma unroll 1
    for (;; resuming = false) {
      u32 earlier = 0, nans = resuming ? gather(earlier) : count();
      if (at_.digits == 0) nans = block_.total(nans);
      if (p_.splits > 1 && !resuming) return pause(nans);
      if (at_.digits == 0) compacts = !refuses(nans);
      if (!compacts || advance(earlier)) break;
    }
    if (p_.splits > 1 && ptx::thread() == 0) share(split_).done = true;
    if (compacts) compact();
  }

 private:
  struct Held {
    Key bits;  // widened: the compiler would spend registers on packing bytes
    i64 id;
    bool present, kept;
  };

  // Calls f(held, position) for each tile, where element i is at position + 32 * i.
  template <class F>
  DEVICE void each_tile(F f) const {
#pragma unroll 1
    for (u32 first = from_; first < to_; first += kAtOnce * ptx::threads()) {
      const u32 position = first + warp() * 32 * kAtOnce + lane();
      Held held[kAtOnce] = {};
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (position + 32 * i < to_) {
          held[i] = {elements_.bits(position + 32 * i),
                     kListed ? elements_.id(position + 32 * i) : 0, true,
                     elements_.is_kept(position + 32 * i)};
        }
      }
      for_each(held, [&](Held& x) {
        x.present &= !kListed || x.id != p_.absent_id;
        x.present &= !(kExtended && p_.on_nan == OnNan::skip && elements_.is_nan(x.bits));
      });
      f(held, position);
    }
  }

  DEVICE u32 id_digits() const {
    return greater(at_.digits, u32(sizeof(Element))) - sizeof(Element);
  }

  // Whether an element starts before the known digits, and whether with them.
  struct Standing {
    bool ahead, tied;
  };

  DEVICE Standing standing(const Held& x) const {
    const Key key = first_digits(elements_.key(x.bits, x.kept), at_.digits), known = at_.key;
    const u64 id = kListed ? first_digits(elements_.id_key(x.id), id_digits()) : at_.id;
    return {x.present && (key < known || (key == known && id < at_.id)),
            x.present && key == known && id == at_.id};
  }

  // Counts the next digit of the tied elements, and returns this thread's number of NaNs.
  DEVICE u32 count() const {
    u32 nans = 0;
    each_tile([&](const Held(&held)[kAtOnce], u32) {
      for_each(held, [&](const Held& x) {
        const u32 digit = kListed && at_.digits >= sizeof(Element)
                              ? elements_.id_key(x.id) >> (56 - 8 * id_digits())
                              : elements_.key(x.bits, x.kept) >> 8 * (sizeof(Key) - 1 - at_.digits);
        nans += x.present && elements_.is_nan(x.bits);
        count_from(0, 0, standing(x).tied ? digit % kBins : kBins);
      });
    });
    return nans;
  }

  DEVICE Scratch::Share& share(u32 split) const { return Scratch::of(p_, row_).shares()[split]; }

  // Leaves this block's counts for the next launch.
  DEVICE void pause(u32 nans) const {
    Scratch::Share& block_share = share(split_);
    ptx::sync_block();
    if (ptx::thread() < kBins) {
      ptx::store(&block_share.bins[p_.stage % 2][ptx::thread()], header().bins[ptx::thread()]);
    }
    if (ptx::thread() != 0) return;
    block_share.progress = at_, block_share.done = false;
    if (at_.digits == 0) block_share.nans = nans;
  }

  // Takes the place of `count`, with all blocks' counts from the launch before.
  DEVICE u32 gather(u32& earlier) const {
    const u32 bin = ptx::thread() % kBins, splits = p_.splits;
    u32 all = 0, nans = 0;
    each_loaded<16>(
        ptx::thread() / kBins, splits, ptx::threads() / kBins,
        [&](u32 split) { return ptx::load(&share(split).bins[(p_.stage - 1) % 2][bin]); },
        [&](u32 split, u32 theirs) { all += theirs, earlier += split < split_ ? theirs : 0; });
    ptx::shared_add(header().bins + bin, all);
#pragma unroll 1
    for (u32 split = ptx::thread(); at_.digits == 0 && split < splits; split += ptx::threads()) {
      nans += ptx::load(&share(split).nans);
    }
    return nans;
  }

  // Ends a round, and says whether it was the last. `earlier` is this thread's part of the earlier
  // blocks' count in bin thread % kBins.
  DEVICE bool advance(u32 earlier) {
    const Cut cut = end_digit(p_, at_.ties);
    const u64 digit = cut.key >> 8;
    if (p_.splits > 1) {
      at_.earlier_ahead += block_.total(ptx::thread() % kBins < digit ? earlier : 0);
      at_.earlier_ties = block_.total(ptx::thread() % kBins == digit ? earlier : 0);
    }
    if (cut.state == Cut::missed) return true;  // fewer than k: with no digit known, all are tied
    if (at_.digits < sizeof(Element)) {
      at_.key |= digit << 8 * (sizeof(Key) - 1 - at_.digits);
    } else {
      at_.id |= digit << (56 - 8 * id_digits());
    }
    at_.ties = cut.ties;
    return ++at_.digits == sizeof(Element) + p_.ids.item_size || cut.state == Cut::found;
  }

  DEVICE bool is_last() const { return split_ == p_.splits - 1; }
  DEVICE bool needs_sort() const { return kListed || p_.by_rank; }
  DEVICE bool sorts_here() const { return p_.splits == 1 && p_.most <= kMaxK; }

  DEVICE void note_winners(u32 count) const {
    if (needs_sort() && !sorts_here() && ptx::thread() == 0) {
      ptx::store(&Scratch::of(p_, row_).winners, count);
    }
  }

  DEVICE bool refuses(u32 nans) const {
    if (nans == 0 || p_.on_nan == OnNan::rank) return false;
    if (is_last()) elements_.slots().report_nan(), note_winners(0);
    return true;
  }

  // Takes the winners in the row's order, to the output or to be sorted.
  DEVICE void compact() {
    u32* positions =
        sorts_here() ? shared_at<u32>(p_.plan.winners_at) : Scratch::of(p_, row_).positions(p_);
    u32 ties = at_.ties - lesser(at_.ties, at_.earlier_ties);
    u32 next = at_.earlier_ahead + at_.ties - ties;
    each_tile([&](const Held(&held)[kAtOnce], u32 position) {
      // Counts of those ahead and those tied share a word. So do marks for this thread's own.
      u32 marks = 0, in_warp = 0;
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        const Standing is = standing(held[i]);
        marks |= (is.ahead | is.tied << 16) << i;
        in_warp += is.ahead | is.tied << 16;
      }
      const Sums sums = block_.sum_warps(in_warp = ptx::warp_sum(in_warp));
      const auto taken = [&](u32 counts) { return (counts & 0xffff) + lesser(counts >> 16, ties); };
      // All loads come before any store, which they could not pass.
      i64 ids[kAtOnce];
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (!needs_sort() && marks & 0x10001 << i) ids[i] = elements_.id(position + 32 * i);
      }
      u32 before = sums.before;
#pragma unroll
      for (u32 i = 0; i < kAtOnce; ++i) {
        if (before == sums.before + in_warp) break;
        const bool is_ahead = marks >> i & 1, is_tied = marks >> 16 >> i & 1;
        const u32 ahead = ptx::ballot(is_ahead), tied = ptx::ballot(is_tied);
        const auto among = [&](u32 lanes) {
          return ptx::popcount(ahead & lanes) + (ptx::popcount(tied & lanes) << 16);
        };
        const u32 counts = before + among(lanes_below());
        before += among(~0u);
        if (!is_ahead && !(is_tied && counts >> 16 < ties)) continue;
        if (needs_sort()) {
          positions[next + taken(counts)] = position + 32 * i;
        } else {
          elements_.put(next + taken(counts), {held[i].bits, ids[i]});
        }
      }
      next += taken(sums.total);
      ties -= lesser(sums.total >> 16, ties);
    });
    if (is_last()) elements_.slots().fill_from(next), note_winners(next);
    if (!needs_sort() || !sorts_here()) return;
    ptx::sync_block();
    elements_.sort(positions, next, block_);
    elements_.output_all(positions, next);
  }

  const GeneralParams& p_;
  const u32 row_, split_;
  const Elements elements_;
  u32 from_, to_;  // this block's share of the window
  Progress at_;
  Block block_;
};

KERNEL(general_rows, GeneralParams) {
  clear_bins();
  await_inputs();
  const u32 row = ptx::block() / p.splits;
  if (is_passed_over(p, row)) return;
  if (kListed && p.counters && ptx::thread() == 0) {
    ptx::store(&p.counters.at<Counters>(row)->redo_end, 0u);
  }
  Selection selection(p);
  prepare_slots(p, row);
  ptx::sync_block();
  selection.run();
}
